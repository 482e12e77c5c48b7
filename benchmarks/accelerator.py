"""Checks and times each kernel on the default device, beside XLA, cuDNN and PyTorch if installed.

It also times whole-model decoding. It needs no network. The workloads run in a second process,
which is replaced after any trouble, so a kernel that hangs or crashes costs only its own workload.
The whole run ends within 8 minutes.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import multiprocessing
import os
import sys
import time
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A checkout runs without being installed.
sys.path += [str(Path(__file__).parent), str(Path(__file__).parent.parent)]

from accelerator_workloads import CUDNN, FIRST, OTHERS, PLAIN, PYTORCH, Workload

import portakern as pk
from portakern._dispatch import registry
from portakern._dispatch.leaves import is_quantized
from portakern._dispatch.tuning.race import describe, mismatch, seconds_in_turns
from portakern._trials.probe import MODELS, Floats, Model, Probe

_SECONDS, _SECONDS_A_WORKLOAD = 450, 120
_TINY = Model(128, 256, 2, 1, 512, 128, (1, 16, 128))
_LAYERS, _TINY_LAYERS = 32, 2
_MEMORY, _MEMORY_BYTES = "reading memory", 1 << 30
_DEFAULT = "portakern"
_DECODING = {"int4 model, a token": "int4", "bfloat16 model, a token": None}
_CALLS = FIRST | OTHERS
WORKLOADS = (_MEMORY, *FIRST, *_DECODING, *OTHERS)

Run = Callable[[], Any]
Inputs = Sequence[Sequence[Any]]  # for each copy, a cotangent and the arguments


def _in_jax(probe: Probe, inputs: Inputs) -> tuple[Run, Any]:
    """A call to time, and the first copy's results."""
    program = probe.program
    compiled = jax.jit(lambda inputs: [program(*each) for each in inputs]).lower(inputs).compile()
    return functools.partial(compiled, inputs), compiled(inputs)[0]


def _in_pytorch(torch: Any, work: Workload, inputs: Inputs) -> tuple[Run, Any]:
    def tensor_of(arg: Any) -> Any:
        is_quantized = isinstance(arg, pk.QuantizedArray)
        return work.tensor_of(torch, arg) if is_quantized else torch.from_dlpack(arg)

    tensors = [list(map(tensor_of, each)) for each in jax.block_until_ready(inputs)]
    is_cuda = tensors[0][0].is_cuda

    def program(cotangent: Any, *args: Any) -> list[Any]:
        varied = [arg.detach().requires_grad_() for arg in args[: work.probe.trained]]
        result = work.pytorch(torch, *varied, *args[len(varied) :])
        return [result, *(torch.autograd.grad(result, varied, cotangent) if varied else ())]

    def launch() -> Any:
        return [program(*each) for each in tensors]

    results, replay = [np.asarray(t.detach().float().cpu()) for t in launch()[0]], launch
    if is_cuda and work.copies > 1:  # Python takes longer to launch these than they take to run.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            launch()
        replay = graph.replay
    wait = torch.cuda.synchronize if is_cuda else lambda: None

    def run(held: Any = tensors) -> Any:  # A graph holds only the tensors' addresses.
        replay()
        return types.SimpleNamespace(block_until_ready=wait)

    return run, results


def _rivals(work: Workload, inputs: Inputs) -> Iterator[tuple[str, Callable[[], tuple[Run, Any]]]]:
    def in_jax(function: Callable[..., Any]) -> Any:
        return lambda: _in_jax(dataclasses.replace(work.probe, function=function), inputs)

    platform = pk.device.get_device()
    for kernel in registry.names_on(platform, work.probe.op):
        with pk.use(kernel):
            chosen = pk.explain(work.probe.function, *inputs[0][1:])[0].kernel
        if chosen == kernel:
            yield kernel, in_jax(functools.partial(work.probe.function, implementation=kernel))
    for name, function in work.peers.items():
        if name != CUDNN or platform == "cuda":
            yield name, in_jax(function)
    with contextlib.suppress(ImportError):
        if work.pytorch:
            import torch

            if platform == "cpu" or (platform in ("cuda", "rocm") and torch.cuda.is_available()):
                torch.cuda.empty_cache()
                yield PYTORCH, lambda: _in_pytorch(torch, work, inputs)


def run_workload(name: str, tiny: bool) -> dict[str, Any]:
    device = pk.device.DeviceInfo()
    is_before_ampere = device.platform == "cuda" and float(device.compute_capability) < 8
    dtype, sizes = "float16" if is_before_ampere else "bfloat16", _TINY if tiny else MODELS["large"]
    if name == _MEMORY:
        result = _time_memory(_MEMORY_BYTES >> 10 * tiny)
    elif name in _DECODING:
        result = _time_decoding(sizes, _TINY_LAYERS if tiny else _LAYERS, dtype, _DECODING[name])
    else:
        work = _CALLS[name](sizes, dtype)
        result = _time_call(work, min(work.copies, 2) if tiny else work.copies)
    where = f"{device.kind}, jax {jax.__version__}{', float16 for bfloat16' * is_before_ampere}"
    result = {"device": where, "default": None, "problems": {}} | result
    return result | {"failed": not result["problems"].keys() <= {PLAIN, CUDNN, PYTORCH}}


def _reference(function: Callable[..., Any], *args: Any) -> Any:
    """The portable forms' result in full float32."""

    def wide(array: Any) -> Any:
        is_float = not is_quantized(array) and jnp.issubdtype(array.dtype, jnp.floating)
        return array.astype(jnp.float32) if is_float else array

    def widened(*args: Any) -> Any:
        return function(*jax.tree.map(wide, args, is_leaf=is_quantized))

    with pk.use("xla"), jax.default_matmul_precision("highest"):
        return jax.device_get(jax.jit(widened)(*args))


def _time_call(work: Workload, copies: int) -> dict[str, Any]:
    """Checks each rival against the portable form in float32, and times those that are right."""
    args = [jax.jit(make)(jax.random.key(seed)) for seed, make in enumerate(work.probe.makers)]
    result = jax.eval_shape(work.probe.function, *args)
    first = [Floats(result.shape, result.dtype.name)(jax.random.key(-1)), *args]
    expected = _reference(work.probe.program, *first)
    inputs = [first, *(jax.tree.map(jnp.copy, first) for _ in range(copies - 1))]
    runs, problems = {}, {}
    for rival, build in _rivals(work, inputs):
        try:
            run, got = build()
            problem = mismatch(got, expected)
        except Exception as error:  # A kernel or its compiler may raise anything.
            problem = describe(error)
        if problem:
            problems[rival] = problem
        else:
            runs[rival] = run
    times = seconds_in_turns(list(runs.values()))
    return {
        "default": pk.explain(work.probe.function, *args)[0].kernel,
        "seconds": {rival: t / copies for rival, t in zip(runs, times, strict=True)},
        "bytes": _bytes(args),
        "problems": problems,
    }


def _time_memory(size: int) -> dict[str, Any]:
    run = functools.partial(jax.jit(jnp.sum), jnp.ones(size // 4, jnp.float32))
    run()
    return {"seconds": {PLAIN: seconds_in_turns([run])[0]}, "bytes": size}


def _time_decoding(sizes: Model, layers: int, dtype: str, format: str | None) -> dict[str, Any]:
    """One sequence, an eighth of the way through the context."""
    import accelerator_decoding as decoding  # Only this needs Flax.

    make = decoding.model_maker(sizes, layers, dtype, format)
    size, limit = _bytes(jax.eval_shape(make)), pk.device.memory_stats()["limit"]
    if limit and size > limit:
        return {"seconds": {}, "skipped": f"its {size / 2**30:.0f} GiB of weights do not fit"}
    run = decoding.decoder_of(make(), sizes.context // 8)
    run()
    return {"seconds": {_DEFAULT: seconds_in_turns([run])[0] / decoding.STEPS}}


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _serve(names: Sequence[str], tiny: bool, pipe: Any) -> None:
    warnings.filterwarnings("ignore", ".*slower portable forms")  # The CPU's build is not needed.
    for name in names:
        pipe.send(run_workload(name, tiny))
        jax.clear_caches()


def results_of(
    names: Sequence[str], tiny: bool, seconds: float = _SECONDS, serve: Any = _serve
) -> Iterator[tuple[str, dict[str, Any]]]:
    context, waiting = multiprocessing.get_context("spawn"), list(names)
    deadline = time.monotonic() + seconds
    while waiting and time.monotonic() < deadline:
        ours, theirs = context.Pipe(duplex=False)
        worker = context.Process(target=serve, args=(waiting, tiny, theirs), daemon=True)
        worker.start()
        theirs.close()
        while waiting:
            allowed = max(min(deadline - time.monotonic(), _SECONDS_A_WORKLOAD), 0)
            result = _received(ours, worker, allowed)
            yield waiting.pop(0), result
            if result["problems"]:  # A fault on a GPU spoils every later call in its process.
                break
        worker.kill()
        worker.join()
    for name in waiting:
        yield name, _failure("the run's time was over; name it to run it alone")


def _received(pipe: Any, worker: Any, seconds: float) -> dict[str, Any]:
    try:
        return pipe.recv() if pipe.poll(seconds) else _failure(f"it took over {seconds:.0f} s")
    except EOFError:
        worker.join(5)
        return _failure(f"it ended with status {worker.exitcode}")


def _failure(problem: str) -> dict[str, Any]:
    return {"seconds": {}, "problems": {"the process": problem}, "failed": True}


def _print(name: str, result: dict[str, Any]) -> None:
    print(f"{name} ({result.get('device', 'not measured')})")
    for rival, seconds in result["seconds"].items():
        print(
            f"  {rival:<18}{seconds * 1e3:10.4f} ms{'  (default)' * (rival == result['default'])}"
        )
    for rival, problem in result["problems"].items():
        print(f"  {rival:<18} FAILED: {problem}")
    if "skipped" in result:
        print(f"  skipped: {result['skipped']}")
    sys.stdout.flush()


def ratios(results: dict[str, Any]) -> Iterator[str]:
    """How many times as fast as its yardstick each of our kernels is, where both were measured."""

    def times(name: str) -> dict[str, float]:
        return results.get(name, {}).get("seconds", {})

    def fastest(name: str) -> float | None:
        return min(times(name).values(), default=None)

    row, decode = "int4 matmul, 1 row", "decode attention"
    yardsticks = [(name, "cuDNN's speed", times(name).get(CUDNN)) for name in results]
    yardsticks += [
        (row, "the fastest bfloat16 matmul's speed", fastest("bfloat16 matmul, 1 row")),
        (row, "the speed of PyTorch's int4", times(row).get(PYTORCH)),
        ("int4 model, a token", "the bfloat16 model's speed", fastest("bfloat16 model, a token")),
    ]
    if times(decode) and (reading := fastest(_MEMORY)):
        share = results[decode]["bytes"] / results[_MEMORY]["bytes"]
        yardsticks.append((decode, "the speed of only reading its bytes", reading * share))
    for name, what, theirs in yardsticks:
        for rival, ours in times(name).items():
            if theirs and rival not in (PLAIN, CUDNN, PYTORCH):
                yield f"{name}: {rival} has {theirs / ours:.2f} times {what}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the workloads whose names hold any of these")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try the script out")
    parser.add_argument("--json", type=Path, help="write the results here too")
    arguments = parser.parse_args()
    names = [name for name in WORKLOADS if any(part in name for part in arguments.only or [""])]
    if not names:
        parser.error(f"no workload matches. They are: {'; '.join(WORKLOADS)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room.
    results = {}
    for name, result in results_of(names, arguments.tiny):
        results[name] = result
        _print(name, result)
    print("", *ratios(results), sep="\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    return int(any(result["failed"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
