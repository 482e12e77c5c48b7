"""What this machine can do at most, and a workload's share of that."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import timing


class Limits(NamedTuple):
    """Each is a rate a second. A multiply-add is two operations."""

    float_operations: float
    int8_operations: float
    bfloat16_operations: float
    bytes_read: float

    def share(
        self, seconds: float, operations: float, nbytes: float, arithmetic: str
    ) -> tuple[float, str]:
        """The least possible time over the time taken, and what sets the least."""
        rates = {"int8": self.int8_operations, "bfloat16": self.bfloat16_operations}
        rate = max(rates.get(arithmetic, 0), self.float_operations)
        least, name = max((operations / rate, "arithmetic"), (nbytes / self.bytes_read, "memory"))
        return least / seconds, name

    def __str__(self) -> str:
        floats, integers, pairs, read = (rate / 1e9 for rate in self)
        return (
            f"{floats:.0f} GFLOP/s in float32, {pairs:.0f} in bfloat16, "
            f"{integers:.0f} GOP/s in int8, {read:.1f} GB/s read"
        )


def measure() -> Limits:
    here = Path(__file__).resolve()
    sources = here.with_suffix(".cc"), here.parents[1] / "kernels" / "cpu" / "pairs.cc"
    flags = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "limits")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", program], check=True)
        return Limits(
            *map(float, subprocess.check_output([program, str(timing.threads())]).split())
        )
