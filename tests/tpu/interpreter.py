"""Runs the TPU kernels on the CPU, in Pallas's TPU interpreter with race detection on."""

import dataclasses
import functools
import gc
import os
import threading
from unittest import mock

import jax
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from tpu.cases import CASES

from portakern._backends import tpu
from portakern._backends.tpu import weights
from portakern._dispatch import registry
from portakern._trials.run import run_case

_NAME, _CHIP = "interpreted_tpu", "TPU v5"
_pallas_call = pl.pallas_call
_lock = threading.Lock()  # the interpreter's memory is global


def prepare_process():
    """Call it before the CPU backend starts."""
    # The interpreter's callbacks wait for programs of their own, which starves a small pool.
    os.environ["PJRT_NPROC"] = "16"
    # Each program runs once, so compiling is nearly all of the time.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(200_000, 50, 100)
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def _on_cpu(kernel, settings):
    """The kernel as it would be chosen on the chip, with `settings` in place of its own."""

    def configure(call):
        first = kernel.configure(dataclasses.replace(call, chip=_CHIP))[0]
        return [{name: settings.get(name, value) for name, value in first.items()}]

    return "cpu", dataclasses.replace(
        kernel,
        name=_NAME,
        supports=lambda call: kernel.supports(dataclasses.replace(call, chip=_CHIP)),
        configure=configure,
    )


def _interpreted(ran, *args, name, **options):
    """Kernels are traced too late for the interpreter's effects, so a callback runs each."""

    axes = zip(
        options["grid_spec"].grid, options["compiler_params"].dimension_semantics, strict=True
    )
    # Two cores share the parallel axes, as on a v5p. One alone would have none to race with.
    cores = 2 if any(kind == pltpu.PARALLEL and size > 1 for size, kind in axes) else 1
    params = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=cores, random_seed=0)
    # The interpreter gives an aliased result the wrong shape unless it is whole blocks.
    del options["input_output_aliases"]

    def call(*arrays):
        function = _pallas_call(*args, name=name, interpret=params, **options)
        traced, types = jax.make_jaxpr(function, return_shape=True)(*arrays)
        operands = [*traced.consts, *arrays]
        program = jax.jit(functools.partial(_evaluate, traced))
        compiled = program.lower(*map(_type_of, operands)).compile()

        def run(*operands):
            with _lock:
                pltpu.reset_tpu_interpret_mode_state()
                results = jax.device_get(compiled(*operands))
                assert not interpret_pallas_call.races.races_found, f"{name} has a race"
                ran.add(name.removeprefix("portakern_"))
            return results

        results = jax.pure_callback(run, jax.tree.leaves(types), *operands)
        return jax.tree.structure(types).unflatten(results)

    return call


def _type_of(array):
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _evaluate(traced, *operands):
    count = len(traced.consts)
    return jax.core.eval_jaxpr(traced.jaxpr, operands[:count], *operands[count:])


@dataclasses.dataclass(frozen=True)
class Report:
    """An `Outcome` that can leave the process, with the kernels that ran to their end."""

    declined: str | None
    passed: bool
    text: str
    kernels: set


def interpret(name, settings=None):
    ran, settings = set(), settings or {}
    kernels = [_on_cpu(kernel, settings) for kernel in tpu.load().kernels]
    with (
        mock.patch.object(registry, "_registered", kernels),
        mock.patch.object(pl, "pallas_call", functools.partial(_interpreted, ran)),
        mock.patch.object(weights, "_MOST_DEPTH", settings.get("most_depth", weights._MOST_DEPTH)),
    ):
        outcome = run_case(CASES[name], _NAME, "cpu")
    return Report(outcome.declined, outcome.passed, repr(outcome), ran)
