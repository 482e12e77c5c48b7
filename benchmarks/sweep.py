"""The default kernels beside plain JAX, from tiny sizes to ten times the suite's, and by format.

A rate that holds as the size grows shows that time grows no faster than the work.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import jax
import timing
import torch
import workloads
from workloads import OURS, PLAIN

from portakern._quant.formats import FORMATS

_ATTENTION = [
    *((length, length, 16, 4, 64) for length in (2, 7, 33, 200, 1001, 3000)),
    *((1500, 1500, 8, 8, size) for size in (32, 80, 128, 256)),
]
_PRODUCTS = [
    *((rows, size, size + 3) for rows in (1, 3, 40) for size in (8, 67, 301, 1024)),
    *((rows, 4096, 4096) for rows in (1, 5, 16, 257, 2560)),
    *((5000, 33, 17), (50_000, 8, 8), (5000, 200, 100), (64, 20_000, 10), (2048, 576, 1536)),
]


def _cases() -> Iterator[tuple[str, Callable[..., workloads.Workload], tuple[Any, ...]]]:
    for sizes in (*_ATTENTION, (6500, 6500, 16, 4, 64)):
        yield "attention", workloads.attention, sizes
    for sizes in _ATTENTION:
        yield "attention gradients", workloads.attention, (*sizes, True)
    for keys in (5, 130, 1111, 8192, 81_920):
        yield "decode attention", workloads.attention, (1, keys, 32, 8, 128)
    for format in ("float32", "bfloat16", "int4"):
        for sizes in _PRODUCTS:
            yield f"matmul {format}", workloads.matmul, (*sizes, format)
    for sizes in ((1, 16, 40), (9, 129, 515), (1, 960, 2560), (2048, 576, 1536)):
        yield "gated_mlp", workloads.gated_mlp, sizes
    for sizes in ((3, 8, 11), (50, 65, 1001), (515, 576, 8191), (2048, 576, 49152)):
        yield "loss", workloads.cross_entropy, sizes
    for sizes in ((5, 8, 9, 2), (101, 65, 130, 7), (2048, 1024, 512, 32), (20_480, 1024, 512, 32)):
        yield "ragged_dot", workloads.ragged_dot, sizes
    for backward in (False, True):
        for sizes in ((1, 7), (1, 960), (5000, 9), (33, 1001), (4096, 4096), (13_000, 13_001)):
            yield "rms_norm", workloads.rms_norm, (*sizes, backward)
    for format in FORMATS:
        yield "formats", workloads.matmul, (1, 4096, 14336, format)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names hold any of these")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(timing.threads())
    print(timing.machine())
    for name, make, sizes in _cases():
        if not any(part in name for part in arguments.only or [""]):
            continue
        work = make(*sizes)
        times = work.time(dict.fromkeys([OURS, PLAIN, work.peer]), arguments.rounds)
        ours = times.pop(OURS).median
        ratios = ", ".join(f"{t.median / ours:.2f}x {rival}" for rival, t in times.items())
        rates = f"{work.flops / ours / 1e9:.1f} GFLOP/s, {work.bytes_read / ours / 1e9:.1f} GB/s"
        print(f"{name} {sizes}: {ours * 1e3:.3f} ms, {rates}; {ratios}", flush=True)
        del work
        jax.clear_caches()


if __name__ == "__main__":
    main()
