"""Cases for `hadamard`."""

from typing import Any

from portakern._ops.hadamard import hadamard, oracle
from portakern._trials.case import Case, normal


def case(name: str, shape: tuple[int, ...], block_size: int, **spread: Any) -> Case:
    arguments = {"x": normal(*shape, **spread), "block_size": block_size}
    return Case("hadamard", name, hadamard, oracle.hadamard, arguments, ("x",))


CASES = [
    *case("odd_sizes", (2, 3, 192), 64).in_dtypes(),
    *(case(f"blocks_of_{1 << power}", (5, 3 << power), 1 << power) for power in range(1, 10)),
    case("vector", (16,), 16),
    case("no_rows", (0, 16), 4),
    # The sums pass 65504 before they are scaled.
    *case("large_sums", (3, 256), 256, mean=1000, std=100).in_dtypes(["float16"]),
    *case("plain", (8, 256), 32).showing(),
    *(
        each
        for size in (32, 128)
        for each in case(f"blocks_of_{size}", (8, 256), size).showing(f"block_size={size}")
    ),
]
