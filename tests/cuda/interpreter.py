"""Runs the Mosaic GPU kernels on the CPU, in Pallas's GPU interpreter with race detection on."""

import contextlib
import dataclasses
import functools
import os
import threading
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from cuda.cases import EXTRA, SHARED
from cuda.chips import H100
from jax._src import callback
from jax._src.pallas.mosaic.interpret import thread_map
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, shared_memory
from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call as state
from jax._src.pallas.mosaic_gpu.interpret.race_detection_state import GPURaceDetectionState
from jax.experimental.pallas import mosaic_gpu as plgpu

from portakern._backends import cuda
from portakern._backends.cuda.mosaic import inline, launch
from portakern._dispatch import registry
from portakern._trials.run import run_case

_NAME = "interpreted_gpu"
_call = launch._call
_lock = threading.Lock()  # the interpreter's memory is global
_compiling, _compiled = threading.Lock(), {}


class Result(NamedTuple):
    declined: str | None
    passed: bool
    summary: str
    programs: set[str]  # those that ran to their end


def prepare():
    """Call it before the CPU backend starts."""
    # The interpreter's threads wait for each other in callbacks, which starves a small pool.
    os.environ["PJRT_NPROC"] = "16"
    # Each program runs once, so optimising it would be most of the time.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # Neither changes what is checked. Without them the interpreter takes several times as long.
    callback.io_callback_impl = _call_without_transfers
    if hasattr(shared_memory, "_to_int"):  # it refuses NumPy's scalars
        shared_memory._to_int = lambda x: x if isinstance(x, jax.core.Tracer) else int(x)
    thread_map._run_jaxpr = _run_compiled_once


def _call_without_transfers(*args, callback, **_):
    return jax.tree.map(np.asarray, callback(*map(np.array, args)))


def _run_compiled_once(jaxpr, *args):
    with _compiling:  # or each warpgroup's thread compiles its own copy
        if jaxpr not in _compiled:
            _compiled[jaxpr] = (
                jax.jit(functools.partial(thread_map._run, jaxpr)).lower(*args).compile()
            )
    _compiled[jaxpr](*args)


def _as_on(chip, kernel):
    def supports(call):
        return kernel.supports(dataclasses.replace(call, chip=chip))

    def configure(call):
        return kernel.configure(dataclasses.replace(call, chip=chip))

    return dataclasses.replace(kernel, name=_NAME, supports=supports, configure=configure)


def _in_a_callback(programs, entry, inputs, sums, *, kernel_name, **options):
    """Kernels are traced at lowering, which is too late to declare the interpreter's effects."""
    interpret = plgpu.InterpretGPUParams(detect_races=True)
    interpreted = jax.jit(functools.partial(_call, entry, interpret=interpret, **options))
    lowered = interpreted.lower(*jax.tree.map(jax.typeof, (inputs, sums)))
    compiled = lowered.compile()

    def run(*arrays):
        with _lock, _with_atomic(sums):
            state.reset_gpu_interpret_mode_state()
            results = jax.device_get(compiled(*arrays))
            assert not state.get_races().races_found, f"{kernel_name} has a race"
            programs.add(kernel_name.removeprefix("portakern_"))
        return results

    return jax.pure_callback(run, lowered.out_info, inputs, sums)


def _with_atomic(sums):
    """The stand-in for an atomic add writes all of a sum, and nothing else writes so."""
    wholes, check = [(slice(0, each.size, 1),) for each in sums], GPURaceDetectionState.check_write

    def check_write(self, thread, clock, key, window, *args, **kwargs):
        if window.range not in wholes:
            check(self, thread, clock, key, window, *args, **kwargs)

    return mock.patch.object(GPURaceDetectionState, "check_write", check_write)


def _mma(total, left, right):
    return total + jnp.dot(left, right, preferred_element_type=total.dtype)


def _gather(ref, index, layout=None, *, in_runs=False):
    """An index out of range gives NaN, or the least integer."""
    return ref[...].at[index].get(mode="fill", wrap_negative_indices=False)


def _scatter_add(ref, index, values):
    """The interpreter runs one thread block at a time."""
    ref[...] = ref[...].at[index].add(values)


@contextlib.contextmanager
def _standing_in(programs, chip):
    """For what the interpreter has no rule for, which only the compiler's tests reach."""
    steps = {"gather": _gather, "scatter_add": _scatter_add, "as_left_factor": lambda x: x}
    fill = 0 if chip == H100 else None  # Elsewhere a copy from out of bounds is an error.
    with (
        mock.patch.object(gpu_callbacks.AsyncCopyGmemToSmemTask, "out_of_bounds_source_fill", fill),
        mock.patch.multiple(inline, **steps),
        mock.patch.object(plgpu, "mma", _mma),
        mock.patch.object(launch, "_call", functools.partial(_in_a_callback, programs)),
    ):
        yield


def interpret(name, chip):
    """It takes a case's name because a case cannot be sent to another process."""
    programs = set()
    _compiled.clear()
    kernels = [("cpu", _as_on(chip, k)) for k in cuda.load().kernels if k.name == "mosaic_gpu"]
    with mock.patch.object(registry, "_registered", kernels), _standing_in(programs, chip):
        outcome = run_case((SHARED | EXTRA)[name], _NAME, "cpu")
    return Result(outcome.declined, outcome.passed, repr(outcome), programs)


def interpret_unfenced(name, chip):
    """Plants a race: TMA may refill a block that is still being read."""
    with mock.patch.object(launch.Program, "fence"):
        try:
            return interpret(name, chip)
        except jax.errors.JaxRuntimeError as error:
            raise RuntimeError(str(error)) from None
