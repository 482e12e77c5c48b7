"""Times each kernel beside its portable form, plain JAX and the fastest peer, in turns."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import timing
import torch
import workloads
from workloads import OURS, Workload

import portakern as pk

_SECONDS_A_TURN = 0.15


def check(name: str, work: Workload) -> None:
    results = {rival: jax.tree.leaves(run()) for rival, run in work.rivals.items()}
    results[work.peer] = list(map(work.from_peer, results[work.peer]))
    for rival, arrays in results.items():
        for got, wanted in zip(arrays, results[workloads.PLAIN], strict=True):
            got, wanted = np.asarray(got).astype(np.float64), np.asarray(wanted).astype(np.float64)
            error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
            if not error < work.tolerance:
                raise RuntimeError(f"{name}: {rival} is {error:.1e} from plain JAX.")


def measure(name: str, work: Workload, rounds: int) -> dict[str, Any]:
    check(name, work)
    peaks, calls = {}, {}
    for rival, run in work.rivals.items():
        pk.device.empty_cache("cpu")
        with pk.device.track_memory("cpu") as usage:
            start = time.perf_counter()
            run()
            calls[rival] = max(int(_SECONDS_A_TURN / (time.perf_counter() - start)), 1)
        peaks[rival] = usage.increase
    times = timing.in_turns(work.rivals, rounds, calls)
    ours = times[OURS].median
    return {
        "peer": work.peer,
        "ratio": times[work.peer].median / ours,
        "gigaflops": work.flops / ours / 1e9,
        "gigabytes_a_second": work.bytes_read / ours / 1e9,
        "rivals": {
            rival: {"seconds": t.median, "spread": t.spread, "peak_bytes": peaks[rival]}
            for rival, t in times.items()
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the workloads whose names hold any of these")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="write the results here too")
    arguments = parser.parse_args()
    torch.set_num_threads(timing.threads())
    print(timing.machine())
    results = {}
    for name, make in workloads.WORKLOADS.items():
        if arguments.only and not any(part in name for part in arguments.only):
            continue
        result = results[name] = measure(name, make(), arguments.rounds)
        print(
            f"{name}: {result['ratio']:.2f}x {result['peer']}; {result['gigaflops']:.0f} GFLOP/s, "
            f"{result['gigabytes_a_second']:.1f} GB/s"
        )
        for rival, figures in result["rivals"].items():
            print(
                f"  {rival:<13}{figures['seconds'] * 1e3:9.2f} ms  spread {figures['spread']:4.0%}"
                f"  peak {figures['peak_bytes'] / 2**20:5.0f} MiB",
                flush=True,
            )
    if arguments.json:
        report = {"machine": timing.machine(), "workloads": results}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
