"""Checks and times each kernel on the default device, beside XLA and the peers that are installed.

It also times the engine and a training step. It needs no network. The workloads run in a second
process, which is replaced after any trouble, so a kernel that hangs or crashes costs only its own
workload. The whole run ends within 8 minutes.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import multiprocessing
import os
import sys
import tempfile
import time
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A checkout runs without being installed.
sys.path += [str(Path(__file__).parent), str(Path(__file__).parent.parent)]

from accelerator_workloads import (
    CUDNN,
    FIRST,
    HUMMING,
    OTHERS,
    PEERS,
    PLAIN,
    PYTORCH,
    TOKAMAX,
    InPytorch,
    Workload,
)

import portakern as pk
from portakern._dispatch import registry
from portakern._dispatch.leaves import is_quantized
from portakern._dispatch.tuning.race import describe, mismatch, seconds_in_turns
from portakern._trials.probe import MODELS, Floats, Model, Probe

_SECONDS, _SECONDS_A_WORKLOAD, _SECONDS_TO_PREPARE = 450, 120, 90
_TINY = Model(128, 256, 2, 1, 512, 512, (1, 16, 128))
_LAYERS, _TINY_LAYERS = 32, 2
_MEMORY, _MEMORY_BYTES = "reading memory", 1 << 30
_DEFAULT = "portakern"
_DECODING = {
    "int4 engine, 1 request": ("int4", 1),
    "bfloat16 engine, 1 request": (None, 1),
    "int4 engine, 64 requests": ("int4", 64),
}
_TRAINING = "training step"
_CALLS = FIRST | OTHERS
WORKLOADS = (_MEMORY, *FIRST, *_DECODING, _TRAINING, *OTHERS)

Run = Callable[[], Any]
Inputs = Sequence[Sequence[Any]]  # for each copy, a cotangent and the arguments


def _compiled(probe: Probe, inputs: Inputs) -> jax.stages.Compiled:
    return jax.jit(lambda inputs: [probe.program(*each) for each in inputs]).lower(inputs).compile()


def _in_jax(probe: Probe, inputs: Inputs) -> tuple[Run, Any]:
    """A call to time, and the first copy's results."""
    compiled = _compiled(probe, inputs)
    return functools.partial(compiled, inputs), compiled(inputs)[0]


def _in_pytorch(torch: Any, work: Workload, peer: InPytorch, inputs: Inputs) -> tuple[Run, Any]:
    def tensor_of(arg: Any) -> Any:
        is_quantized = isinstance(arg, pk.QuantizedArray)
        return (
            peer.tensor_of(torch, arg)
            if is_quantized and peer.tensor_of
            else torch.from_dlpack(arg)
        )

    tensors = [list(map(tensor_of, each)) for each in jax.block_until_ready(inputs)]
    is_cuda = tensors[0][0].is_cuda

    def program(cotangent: Any, *args: Any) -> list[Any]:
        varied = [arg.detach().requires_grad_() for arg in args[: work.probe.trained]]
        result = peer.function(torch, *varied, *args[len(varied) :])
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


def _probes(work: Workload, args: Sequence[Any]) -> Iterator[tuple[str, Probe]]:
    """The rivals in JAX: each kernel that takes the call, and the peers."""
    platform, functions = pk.device.get_device(), {}
    for kernel in registry.names_on(platform, work.probe.op):
        with pk.use(kernel):
            if pk.explain(work.probe.function, *args)[0].kernel == kernel:
                functions[kernel] = functools.partial(work.probe.function, implementation=kernel)
    for name, function in (functions | work.peers).items():
        if not isinstance(function, InPytorch) and (name != CUDNN or platform == "cuda"):
            yield name, dataclasses.replace(work.probe, function=function)


def _rivals(work: Workload, inputs: Inputs) -> Iterator[tuple[str, Callable[[], tuple[Run, Any]]]]:
    for name, probe in _probes(work, inputs[0][1:]):
        yield name, functools.partial(_in_jax, probe, inputs)
    with contextlib.suppress(ImportError):
        for name, peer in work.peers.items():
            if isinstance(peer, InPytorch):
                import torch

                platform = pk.device.get_device()
                if platform == "cpu" or (
                    platform in ("cuda", "rocm") and torch.cuda.is_available()
                ):
                    torch.cuda.empty_cache()
                    yield name, functools.partial(_in_pytorch, torch, work, peer, inputs)


def _sizes_and_dtype(tiny: bool) -> tuple[Model, str]:
    device = pk.device.DeviceInfo()
    is_before_ampere = device.platform == "cuda" and float(device.compute_capability) < 8
    return _TINY if tiny else MODELS["large"], "float16" if is_before_ampere else "bfloat16"


def _workload(name: str, tiny: bool) -> Workload:
    work = _CALLS[name](*_sizes_and_dtype(tiny))
    return dataclasses.replace(work, copies=min(work.copies, 2)) if tiny else work


def prepare(names: Sequence[str], tiny: bool) -> None:
    """Compiles the calls side by side, into JAX's cache. An error will show when its call runs."""

    def compile_all(name: str) -> None:
        work = _workload(name, tiny)
        args = [jax.eval_shape(make, jax.random.key(0)) for make in work.probe.makers]
        inputs = [[jax.eval_shape(work.probe.function, *args), *args]] * work.copies
        for _, probe in _probes(work, args):
            with contextlib.suppress(Exception):
                _compiled(probe, inputs)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name in filter(_CALLS.__contains__, names):
            pool.submit(compile_all, name)


def run_workload(name: str, tiny: bool) -> dict[str, Any]:
    sizes, dtype = _sizes_and_dtype(tiny)
    if name == _MEMORY:
        result = _time_memory(_MEMORY_BYTES >> 10 * tiny)
    elif name in _DECODING:
        result = _time_decoding(sizes, _TINY_LAYERS if tiny else _LAYERS, dtype, *_DECODING[name])
    else:
        result = (
            _time_training(sizes, dtype) if name == _TRAINING else _time_call(_workload(name, tiny))
        )
    where = f"{pk.device.DeviceInfo().kind}, jax {jax.__version__}"
    where += ", float16 for bfloat16" * (dtype == "float16")
    result = {"device": where, "default": None, "problems": {}} | result
    return result | {"failed": not result["problems"].keys() <= set(PEERS)}


def _reference(function: Callable[..., Any], *args: Any) -> Any:
    """The portable forms' result in full float32."""

    def wide(array: Any) -> Any:
        is_float = not is_quantized(array) and jnp.issubdtype(array.dtype, jnp.floating)
        return array.astype(jnp.float32) if is_float else array

    def widened(*args: Any) -> Any:
        return function(*jax.tree.map(wide, args, is_leaf=is_quantized))

    with pk.use("xla"), jax.default_matmul_precision("highest"):
        return jax.device_get(jax.jit(widened)(*args))


def _time_call(work: Workload) -> dict[str, Any]:
    """Checks each rival against the portable form in float32, and times those that are right."""
    args = [jax.jit(make)(jax.random.key(seed)) for seed, make in enumerate(work.probe.makers)]
    result = jax.eval_shape(work.probe.function, *args)
    first = [Floats(result.shape, result.dtype.name)(jax.random.key(-1)), *args]
    expected = _reference(work.probe.program, *first)
    inputs = [first, *(jax.tree.map(jnp.copy, first) for _ in range(work.copies - 1))]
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
        "seconds": {rival: t / work.copies for rival, t in zip(runs, times, strict=True)},
        "bytes": _bytes(args),
        "problems": problems,
    }


def _time_memory(size: int) -> dict[str, Any]:
    run = functools.partial(jax.jit(jnp.sum), jnp.ones(size // 4, jnp.float32))
    run()
    return {"seconds": {PLAIN: seconds_in_turns([run])[0]}, "bytes": size}


def _time_decoding(
    sizes: Model, layers: int, dtype: str, format: str | None, requests: int
) -> dict[str, Any]:
    """A step, in which each request gets a token, an eighth of the way through the context."""
    import accelerator_models as models  # Only these need Flax.

    make = models.model_maker(sizes, layers, dtype, format)
    size, limit = _bytes(jax.eval_shape(make)), pk.device.memory_stats()["limit"]
    if limit and size > limit:
        return {"seconds": {}, "skipped": f"its {size / 2**30:.0f} GiB of weights do not fit"}
    return {"seconds": {_DEFAULT: models.seconds_a_step(make(), requests, sizes.context // 8)}}


def _time_training(sizes: Model, dtype: str) -> dict[str, Any]:
    """A way whose loss is not plain JAX's is not timed."""
    import accelerator_models as models

    steps, arguments = models.training_steps(sizes, dtype)
    losses = {name: step(*arguments)[0] for name, step in steps.items()}
    problems = {name: p for name in steps if (p := mismatch(losses[name], losses[PLAIN]))}
    runs = {
        n: functools.partial(step, *arguments) for n, step in steps.items() if n not in problems
    }
    times = seconds_in_turns(list(runs.values()))
    return {"seconds": dict(zip(runs, times, strict=True)), "problems": problems}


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
    peers = {CUDNN: "cuDNN's speed", TOKAMAX: "Tokamax's speed", HUMMING: "Humming's speed"}
    yardsticks = [(name, what, times(name).get(p)) for p, what in peers.items() for name in results]
    yardsticks += [
        (row, "the fastest bfloat16 matmul's speed", fastest("bfloat16 matmul, 1 row")),
        (row, "the speed of PyTorch's int4", times(row).get(PYTORCH)),
        (
            "int4 engine, 1 request",
            "the bfloat16 model's speed",
            fastest("bfloat16 engine, 1 request"),
        ),
        (_TRAINING, "plain JAX's speed", times(_TRAINING).get(PLAIN)),
    ]
    if times(decode) and (reading := fastest(_MEMORY)):
        share = results[decode]["bytes"] / results[_MEMORY]["bytes"]
        yardsticks.append((decode, "the speed of only reading its bytes", reading * share))
    for name, what, theirs in yardsticks:
        for rival, ours in times(name).items():
            if theirs and rival not in PEERS:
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
    results, deadline = {}, time.monotonic() + _SECONDS
    with tempfile.TemporaryDirectory() as programs:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", programs)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        context = multiprocessing.get_context("spawn")
        preparing = context.Process(target=prepare, args=(names, arguments.tiny), daemon=True)
        preparing.start()
        preparing.join(_SECONDS_TO_PREPARE)
        preparing.kill()
        for name, result in results_of(names, arguments.tiny, deadline - time.monotonic()):
            results[name] = result
            _print(name, result)
    print("", *ratios(results), sep="\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    return int(any(result["failed"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
