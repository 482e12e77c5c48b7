"""The default kernels beside their peers, from tiny sizes to ten times the suite's, and by format.

A rate that holds as the size grows shows that time grows no faster than the work.
"""

import argparse

import jax
import timing
import torch
from timing import OURS, PLAIN
from workloads import SWEEP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names hold any of these")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(timing.threads())
    print(timing.machine())
    for name, make in SWEEP.items():
        if not any(part in name for part in arguments.only or [""]):
            continue
        work = make()
        times = work.time(dict.fromkeys([OURS, PLAIN, work.peer]), arguments.rounds)
        ours = times.pop(OURS).median
        ratios = ", ".join(f"{t.median / ours:.2f}x {rival}" for rival, t in times.items())
        rates = f"{work.flops / ours / 1e9:.1f} GFLOP/s, {work.bytes_read / ours / 1e9:.1f} GB/s"
        print(f"{name}: {ours * 1e3:.3f} ms, {rates}; {ratios}", flush=True)
        del work
        jax.clear_caches()


if __name__ == "__main__":
    main()
