"""Times large training steps in each `compute_format`, beside plain JAX and PyTorch's autocast."""

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import step_models
import timing
import training
from step_models import MODELS, distance
from steps import JaxStep, figure, keep_programs
from timing import OURS, PLAIN, PYTORCH

import portakern as pk

_FORMATS = {"float32": None, "bfloat16": "bfloat16", "int8": "int8"}
_PEERS = ("jax", "eager", "compiled")
_PRODUCT = 2048, 1024, 4096
Seconds = dict[str, float]


def _steps(name: str, options: argparse.Namespace) -> Seconds:
    keep_programs(options.cache)
    model = step_models.make(name, options.size)
    ours = {
        label: JaxStep(model, "training", functools.partial(pk.accelerate, compute_format=format))
        for label, format in _FORMATS.items()
    }
    rivals: dict[str, Callable[[], object]] = dict(ours)
    if "jax" in options.peers:
        rivals[PLAIN] = JaxStep(model, "training", lambda function: function)
    for peer in sorted(set(options.peers) - {"jax"}):
        import torch
        from step_models import twins

        torch.set_num_threads(timing.threads())
        rivals[f"{PYTORCH} {peer}"] = twins.training(name, model, peer == "compiled", True)
    seconds = {
        rival: taken.median for rival, taken in timing.in_turns(rivals, options.rounds).items()
    }
    errors = {
        label: distance(step.first[2], ours["float32"].first[2]) for label, step in ours.items()
    }
    times = ", ".join(f"{rival} {taken * 1e3:.2f}" for rival, taken in seconds.items())
    worst = ", ".join(f"{label} {error:.3f}" for label, error in errors.items() if error)
    print(f"{name}: ms: {times}; the worst gradient's error: {worst or 0}", flush=True)
    if theirs := [seconds.pop(rival) for rival in rivals if rival.startswith(PYTORCH)]:
        seconds[PYTORCH] = min(theirs)
    return seconds


def _print_table(rows: dict[str, Seconds]) -> None:
    columns = list(next(iter(rows.values())))
    pairs = [("bfloat16", PYTORCH), ("int8", PLAIN), ("int8", "float32")]
    pairs = [(ours, peer) for ours, peer in pairs if peer in columns]
    heads = [*columns, *(f"{ours} over {peer}" for ours, peer in pairs)]
    print(f"\n| Training | {' | '.join(heads)} |\n{'|---' * (len(heads) + 1)}|")
    ratios = {name: [row[peer] / row[ours] for ours, peer in pairs] for name, row in rows.items()}
    means = list(map(statistics.geometric_mean, zip(*ratios.values(), strict=True)))
    for name, found in (*ratios.items(), ("Geometric mean", means)):
        times = [figure(rows[name][column] * 1e3) if name in rows else "" for column in columns]
        print(f"| {' | '.join([name, *times, *(f'**{ratio:.2f}**' for ratio in found)])} |")


def _products(sizes: Sequence[int], rounds: int) -> None:
    rows, depth, columns = sizes
    random = np.random.default_rng(0)
    x, w = (
        jnp.asarray(random.standard_normal(shape, np.float32))
        for shape in ((rows, depth), (depth, columns))
    )
    bare = functools.partial(jnp.dot, preferred_element_type=jnp.int32)
    rounding_x = functools.partial(pk.matmul, input_format="int8")
    calls = {
        "XLA, float32": (jnp.dot, x, w),
        "XLA, int8 with no rounding": (bare, *((a * 16).astype(jnp.int8) for a in (x, w))),
        "compute_format": (functools.partial(pk.matmul, compute_format="int8"), x, w),
        **{
            f"input_format, groups of {size}": (
                rounding_x,
                x,
                pk.quantize(w, "int8", group_size=size),
            )
            for size in (depth, 128, 32)
        },
    }
    rivals = {
        name: functools.partial(lambda f, *a: f(*a).block_until_ready(), jax.jit(function), *arrays)
        for name, (function, *arrays) in calls.items()
    }
    for name, taken in timing.in_turns(rivals, rounds).items():
        print(f"{rows} x {depth} x {columns}, {name}: {taken.median * 1e3:.1f} ms")


def _language_model(rounds: int) -> None:
    trainers = {name: training.Trainer(name, "float32") for name in (OURS, "bfloat16", "int8")}
    for name, taken in timing.in_turns(trainers, rounds).items():
        peak = trainers[name].peak_bytes / 2**20
        print(f"SmolLM2-135M, {name}: {taken.median:.2f} s, {peak:.0f} MiB", flush=True)
        trainers[name].process.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--size", choices=("large", "small"), default="large")
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=_PEERS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cache", type=Path, help="keep the compiled programs in this folder")
    options = parser.parse_args()
    print(timing.machine())
    _products(_PRODUCT, options.rounds)
    _language_model(options.rounds)
    if rows := {name: timing.in_new_process(_steps, name, options) for name in options.models}:
        _print_table(rows)


if __name__ == "__main__":
    main()
