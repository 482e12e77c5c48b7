"""Checks and times each kernel on the default device, beside XLA, cuDNN and PyTorch if installed.

It needs no network and no native build. Each workload has its own process, so a kernel that hangs
or crashes costs only that workload, and the whole run ends within 8 minutes.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import subprocess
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

sys.path.append(str(Path(__file__).parent.parent))  # A checkout runs without being installed.

import portakern as pk
from portakern._dispatch import registry
from portakern._tune import measure
from portakern._tune.probes import MODELS, Floats, GroupSizes, Integers, Model, Probe
from portakern.testing._spread import describe

PLAIN, CUDNN, PYTORCH = "plain JAX", "jax.nn with cuDNN", "PyTorch"
_SECONDS, _SECONDS_A_WORKLOAD = 450, 90
_DTYPE = "bfloat16"
_TINY = Model(128, 256, 2, 1, 512, 128, (1, 16, 128))
# A short call is repeated on this many copies in one program, so that neither the cost of a launch
# nor a cache that holds the weight decides its time.
_COPIES = 16


@dataclasses.dataclass(frozen=True)
class Workload:
    """`peers` are JAX functions. `pytorch` takes the module, then the arguments as tensors."""

    probe: Probe
    peers: dict[str, Callable[..., Any]]
    pytorch: Callable[..., Any] | None
    copies: int = 1


def attention(model: Model, trained: int = 0, decode: bool = False, cap: Any = None) -> Workload:
    size, batch = model.width // model.heads, 8 if decode else 2
    query = Floats((batch, 1 if decode else model.context, model.heads, size), _DTYPE)
    key = Floats((batch, model.context, model.key_heads, size), _DTYPE)
    ours = functools.partial(pk.dot_product_attention, is_causal=not decode, logits_soft_cap=cap)
    probe = Probe("dot_product_attention", ours, (query, key, key), trained)
    if cap:  # No peer has one.
        return Workload(probe, {}, None)
    plain = functools.partial(jax.nn.dot_product_attention, is_causal=not decode)

    def pytorch(torch: Any, *arrays: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(
            *(array.transpose(1, 2) for array in arrays), is_causal=not decode, enable_gqa=True
        ).transpose(1, 2)

    peers = {PLAIN: plain, CUDNN: functools.partial(plain, implementation="cudnn")}
    return Workload(probe, peers, pytorch, _COPIES // 4 if decode else 1)


def matmul(model: Model, weight: str, decode: bool = True) -> Workload:
    x = Floats((model.rows[0 if decode else -1], model.width), _DTYPE)
    probe = Probe(
        "matmul", pk.matmul, (x, Floats((model.width, model.hidden), weight, model.width))
    )
    copies = _COPIES if decode else 1
    if weight == _DTYPE:
        return Workload(probe, {PLAIN: jnp.matmul}, lambda torch, x, w: x @ w, copies)
    return Workload(probe, {PLAIN: lambda x, w: x @ w.dequantize().astype(x.dtype)}, None, copies)


def ragged_dot(model: Model, trained: int = 0, experts: int = 8) -> Workload:
    rows = model.rows[-1]
    rhs = Floats((experts, model.width, model.hidden), _DTYPE, model.width)
    makers = Floats((rows, model.width), _DTYPE), rhs, GroupSizes(rows, experts)

    def loop(torch: Any, lhs: Any, rhs: Any, sizes: Any) -> Any:
        return torch.cat([x @ w for x, w in zip(lhs.split(sizes.tolist()), rhs, strict=True)])

    probe = Probe("ragged_dot", pk.ragged_dot, makers, trained)
    return Workload(probe, {PLAIN: jax.lax.ragged_dot}, loop)


def loss(model: Model) -> Workload:
    rows = model.rows[-1]
    head = Floats((model.width, model.vocabulary), _DTYPE, model.width)
    makers = Floats((rows, model.width), _DTYPE), head, Integers(rows, model.vocabulary)

    def plain(x: Any, w: Any, labels: Any) -> Any:
        logits = jnp.dot(x, w, preferred_element_type=jnp.float32)
        return -jax.nn.log_softmax(logits)[jnp.arange(rows), labels].mean().astype(x.dtype)

    def pytorch(torch: Any, x: Any, w: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy((x @ w).float(), labels.long()).to(x.dtype)

    probe = Probe("linear_cross_entropy", pk.linear_cross_entropy, makers, 2)
    return Workload(probe, {PLAIN: plain}, pytorch)


WORKLOADS: dict[str, Callable[[Model], Workload]] = {
    "causal attention": attention,
    "causal attention and gradients": functools.partial(attention, trained=3),
    **{
        f"{weight} matmul, 1 row": functools.partial(matmul, weight=weight)
        for weight in (_DTYPE, "int4", "int8", "fp8")
    },
    "decode attention": functools.partial(attention, decode=True),
    "capped attention and gradients": functools.partial(attention, trained=3, cap=30.0),
    "int4 matmul, a prompt": functools.partial(matmul, weight="int4", decode=False),
    "ragged_dot and gradients": functools.partial(ragged_dot, trained=2),
    "loss and gradients": loss,
}

Run = Callable[[], Any]
Inputs = Sequence[Sequence[Any]]  # for each copy, a cotangent and the arguments


def _in_jax(probe: Probe, inputs: Inputs) -> tuple[Run, Any]:
    """A call to time, and the first copy's results."""
    program = measure.program_of(probe)
    compiled = jax.jit(lambda inputs: [program(*each) for each in inputs]).lower(inputs).compile()
    return functools.partial(compiled, inputs), compiled(inputs)[0]


def _in_pytorch(torch: Any, work: Workload, inputs: Inputs) -> tuple[Run, Any]:
    tensors = jax.tree.map(torch.from_dlpack, jax.block_until_ready(inputs))
    wait = torch.cuda.synchronize if tensors[0][0].is_cuda else lambda: None

    def program(cotangent: Any, *args: Any) -> list[Any]:
        varied = [arg.detach().requires_grad_() for arg in args[: work.probe.trained]]
        result = work.pytorch(torch, *varied, *args[len(varied) :])
        return [result, *(torch.autograd.grad(result, varied, cotangent) if varied else ())]

    def run() -> Any:
        for each in tensors:
            program(*each)
        return types.SimpleNamespace(block_until_ready=wait)

    return run, [np.asarray(t.detach().float().cpu()) for t in program(*tensors[0])]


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
                yield PYTORCH, lambda: _in_pytorch(torch, work, inputs)


def run_workload(name: str, tiny: bool) -> dict[str, Any]:
    """Checks each rival against the portable form in float32, and times those that are right."""
    work = WORKLOADS[name](_TINY if tiny else MODELS["large"])
    args = [jax.jit(make)(jax.random.key(seed)) for seed, make in enumerate(work.probe.makers)]
    result = jax.eval_shape(work.probe.function, *args)
    first = [Floats(result.shape, result.dtype.name)(jax.random.key(-1)), *args]
    expected = measure.reference(measure.program_of(work.probe), *first)
    copies = min(work.copies, 2) if tiny else work.copies
    inputs = [first, *(jax.tree.map(jnp.copy, first) for _ in range(copies - 1))]
    runs, problems = {}, {}
    for rival, build in _rivals(work, inputs):
        try:
            run, got = build()
            problem = measure.mismatch(got, expected)
        except Exception as error:  # A kernel or its compiler may raise anything.
            problem = describe(error)
        if problem:
            problems[rival] = problem
        else:
            runs[rival] = run
    times = measure.seconds_in_turns(list(runs.values()))
    return {
        "device": f"{pk.device.DeviceInfo().kind}, jax {jax.__version__}",
        "default": pk.explain(work.probe.function, *args)[0].kernel,
        "seconds": {rival: t / copies for rival, t in zip(runs, times, strict=True)},
        "problems": problems,
        "failed": not problems.keys() <= {PLAIN, CUDNN, PYTORCH},
    }


def _in_own_process(name: str, tiny: bool, seconds: float) -> dict[str, Any]:
    command = [sys.executable, __file__, f"--worker={name}", *["--tiny"] * tiny]
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}  # PyTorch needs room.
    try:
        output = subprocess.check_output(command, env=environment, timeout=max(seconds, 0))
    except subprocess.TimeoutExpired:
        problem = f"it did not finish in {max(seconds, 0):.0f} s"
    except subprocess.CalledProcessError as error:
        problem = f"it ended with status {error.returncode}"
    else:
        return json.loads(output.splitlines()[-1])
    return {"seconds": {}, "problems": {"the process": problem}, "failed": True}


def _print(name: str, result: dict[str, Any]) -> None:
    print(f"{name} ({result.get('device', 'not measured')})")
    for rival, seconds in result["seconds"].items():
        print(
            f"  {rival:<18}{seconds * 1e3:10.4f} ms{'  (default)' * (rival == result['default'])}"
        )
    for rival, problem in result["problems"].items():
        print(f"  {rival:<18} FAILED: {problem}")
    sys.stdout.flush()


def ratios(results: dict[str, Any]) -> Iterator[str]:
    """How many times as fast as its yardstick each of our kernels is, where both were measured."""
    times = {name: result["seconds"] for name, result in results.items()}
    yardsticks = [
        (name, "cuDNN's speed", times[name].get(CUDNN)) for name in times if "attention" in name
    ]
    floats = min(times.get(f"{_DTYPE} matmul, 1 row", {}).values(), default=None)
    yardsticks.append(("int4 matmul, 1 row", "the fastest bfloat16 matmul's speed", floats))
    for name, what, theirs in yardsticks:
        for rival, ours in times.get(name, {}).items():
            if theirs and rival not in (PLAIN, CUDNN, PYTORCH):
                yield f"{name}: {rival} has {theirs / ours:.2f} times {what}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the workloads whose names hold any of these")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try the script out")
    parser.add_argument("--json", type=Path, help="write the results here too")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        warnings.filterwarnings("ignore", ".*slower portable forms")  # No native build is needed.
        print(json.dumps(run_workload(arguments.worker, arguments.tiny)))
        return 0
    names = [name for name in WORKLOADS if any(part in name for part in arguments.only or [""])]
    if not names:
        parser.error(f"no workload matches. They are: {'; '.join(WORKLOADS)}")
    results, deadline = {}, time.monotonic() + _SECONDS
    for name in names:
        seconds = min(deadline - time.monotonic(), _SECONDS_A_WORKLOAD)
        results[name] = _in_own_process(name, arguments.tiny, seconds)
        _print(name, results[name])
    print("", *ratios(results), sep="\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    return int(any(result["failed"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
