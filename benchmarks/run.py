"""Times portakern beside its portable forms, plain JAX and the fastest peer, in turns.

Each part imports its own peers, so that only those of the chosen parts need be installed.
"""

import argparse
import contextlib
import functools
import json
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import limits
import numpy as np
import startup
import timing
import torch
import training
from timing import (
    ACCELERATED,
    BARE,
    FIXED,
    FREE,
    LLAMA_CPP,
    NO_PREFIX,
    NO_SPECULATION,
    ONNX,
    OURS,
    PLAIN,
    PORTABLE,
    PYTORCH,
)
from workloads import WORKLOADS

Result = dict[str, Any]


def _result(
    peer: str, times: Mapping[str, timing.Timing], peaks: Mapping[str, int], ours: str = OURS
) -> Result:
    rivals = {
        name: {"seconds": taken.median, "spread": taken.spread, "peak_bytes": peaks.get(name)}
        for name, taken in times.items()
    }
    return {"peer": peer, "ratio": times[peer].median / times[ours].median, "rivals": rivals}


def _kernel(name: str, rounds: int, machine: limits.Limits) -> Iterator[tuple[str, Result]]:
    work = WORKLOADS[name]()
    times = work.time(work.rivals, rounds)
    peaks = {rival: timing.peak_bytes(run) for rival, run in work.rivals.items()}
    share, limit = machine.share(times[OURS].median, work.flops, work.bytes_read, work.arithmetic)
    yield name, _result(work.peer, times, peaks) | {"share": share, "limit": limit}


def _generation(quantize: str, rounds: int) -> Iterator[tuple[str, Result]]:
    import generation

    phases = generation.compare(generation.MODEL, quantize, rounds, generation.GGUF_FOLDER)
    for phase, times in phases.items():
        yield f"SmolLM2-360M {quantize} {phase}", _result(LLAMA_CPP, times, {})


def _trained(
    dtype: str, rounds: int, *turns: tuple[str, ...]
) -> tuple[dict[str, timing.Timing], dict[str, int]]:
    """Only those in one tuple take turns, because plain JAX alone needs about 19 GiB."""
    times, peaks, losses = {}, {}, {}
    for names in turns:
        trainers = {name: training.Trainer(name, dtype) for name in names}
        with contextlib.ExitStack() as stack:
            for trainer in trainers.values():
                stack.enter_context(trainer.process)
            times |= timing.in_turns(trainers, rounds)
        peaks |= {name: trainer.peak_bytes for name, trainer in trainers.items()}
        losses |= {name: trainer.losses for name, trainer in trainers.items()}
    for name, curve in losses.items():
        np.testing.assert_allclose(
            curve, losses[PYTORCH], rtol=1e-3 if dtype == "float32" else 1e-2, err_msg=name
        )
    return times, peaks


def _training(rounds: int) -> Iterator[tuple[str, Result]]:
    measured = _trained("float32", rounds, (OURS, ACCELERATED, PYTORCH), (PORTABLE,), (PLAIN,))
    yield "float32 training step", _result(PYTORCH, *measured)
    yield "Accelerated training step", _result(PLAIN, *measured, ours=ACCELERATED)


def _bfloat16_training(rounds: int) -> Iterator[tuple[str, Result]]:
    yield "bfloat16 training step", _result(PYTORCH, *_trained("bfloat16", rounds, (OURS, PYTORCH)))


def _compared(name: str, measure: str, rounds: int, *peers: str) -> Iterator[tuple[str, Result]]:
    times = pkgutil.resolve_name(measure)(rounds)
    for peer in peers:
        yield name, _result(peer, times, {})


def _startup(release: str, rounds: int) -> Iterator[tuple[str, Result]]:
    commands = {OURS: startup.own_command(), "the release": release}
    times = startup.first_token(commands, rounds)
    yield "First token of a second run", _result("the release", times, {})
    yield "Compiling the portable forms", _result("the release", startup.compiling(commands), {})


def _accelerated_decoding(rounds: int) -> Iterator[tuple[str, Result]]:
    import accelerated

    accelerated.show_rewrite()
    times = accelerated.decoding(rounds)
    yield "Accelerated int4 decode", _result(OURS, times, {}, ours=ACCELERATED)


def _losses(text: Path) -> Iterator[tuple[str, Result]]:
    import calibration
    import perplexity
    import serving

    # These print losses, which have no place among the timings.
    perplexity.main([str(text), "--peer-threads", "1"])
    calibration.compare(text)
    serving.cache_perplexity(text)
    return iter(())


def _gradient_memory() -> Iterator[tuple[str, Result]]:
    import memory

    memory.main()
    return iter(())


def _loading_memory() -> Iterator[tuple[str, Result]]:
    import loading

    loading.report(loading.usual_cases())
    return iter(())


def _run(part: Callable[[], Iterator[tuple[str, Result]]]) -> dict[str, Result]:
    torch.set_num_threads(timing.threads())
    return {f"{name} ({result['peer']})": result for name, result in part()}


def _show(name: str, result: Result) -> None:
    share = f"; {result['share']:.0%} of the {result['limit']} limit" if "share" in result else ""
    print(f"{name}: {result['ratio']:.2f}x{share}")
    for rival, figures in result["rivals"].items():
        line = f"  {rival:<13}{figures['seconds'] * 1e3:9.2f} ms  spread {figures['spread']:4.0%}"
        peak = figures["peak_bytes"]
        print(line if peak is None else f"{line}  peak {peak / 2**20:5.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the parts whose names hold any of these")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--long-rounds", type=int, default=3, help="of training and of batches")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--text", type=Path, help="such as WikiText-2, for the part `losses`")
    parser.add_argument("--release", help="an earlier release's command, for the part `startup`")
    arguments = parser.parse_args()
    machine, rounds, long_rounds = limits.measure(), arguments.rounds, arguments.long_rounds
    print(f"{timing.machine()}\n{machine}")

    parts: dict[str, Callable[[], Iterator[tuple[str, Result]]]] = {
        **{name: functools.partial(_kernel, name, rounds, machine) for name in WORKLOADS},
        **{f"generation {q}": functools.partial(_generation, q, rounds) for q in ("int4", "int8")},
        "training float32": functools.partial(_training, long_rounds),
        "accelerated decoding": functools.partial(_accelerated_decoding, rounds),
    }
    if machine.bfloat16_operations:  # Without them, PyTorch would take most of an hour.
        parts["training bfloat16"] = functools.partial(_bfloat16_training, long_rounds)
    for part, name, measure, count, *peers in (
        ("embeddings", "MiniLM embeddings", "encoders:embeddings", rounds, PYTORCH, ONNX),
        ("images", "ViT-Base, 8 images", "encoders:images", rounds, PYTORCH),
        ("serving equal", "16 requests", "serving:equal_requests", long_rounds, LLAMA_CPP),
        ("serving mixed", "64 mixed requests", "serving:mixed_requests", long_rounds, FIXED),
        ("serving http", "16 clients over HTTP", "serving:over_http", long_rounds, BARE),
        ("serving schema", "Under a JSON schema", "serving:under_a_schema", rounds, FREE),
        ("serving prefix", "First token", "serving:shared_prefix", rounds, NO_PREFIX),
        ("serving drafts", "Copying a passage", "serving:speculation", rounds, NO_SPECULATION),
    ):
        parts[part] = functools.partial(_compared, name, measure, count, *peers)
    if arguments.release:
        parts["startup"] = functools.partial(_startup, arguments.release, rounds)
    parts |= {"memory of gradients": _gradient_memory, "memory of loading": _loading_memory}
    if arguments.text:
        parts["losses"] = functools.partial(_losses, arguments.text)
    chosen = [name for name in parts if any(part in name for part in arguments.only or [""])]
    if not chosen:
        parser.error(f"nothing matches; the parts are: {'; '.join(parts)}")
    results = {}
    for part in chosen:
        for name, result in timing.in_new_process(_run, parts[part]).items():
            results[name] = result
            _show(name, result)
        # After every part, so that a run which is stopped keeps what it has measured.
        if arguments.json:
            report = {"machine": timing.machine(), "limits": machine._asdict(), "results": results}
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
