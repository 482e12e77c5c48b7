"""Tries a kernel on a few small cases like a call, before its first use on a device."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from portakern._dispatch import registry
from portakern._dispatch.leaves import arrays_in, is_quantized, leading_dtype
from portakern._dispatch.primitives import call_p
from portakern._dispatch.rules.computation import Types
from portakern._dispatch.rules.forward import Forward
from portakern._dispatch.tuning.findings import TransientError
from portakern._dispatch.tuning.race import describe, is_out_of_memory
from portakern._dispatch.tuning.store import Result
from portakern._plugins import Kernel
from portakern._trials import examples, table
from portakern._trials.case import Case, Draw, Maker
from portakern._trials.run import PortableFormError, run_case
from portakern._trials.weights import Quantized, weight_of

_MOST_PLAIN_CASES = 3
# The portable form has errors of its own, and a false alarm would cost a user the kernel.
_SLACK = 4
# A call of more elements than this takes the portable form too long.
_MOST_ELEMENTS = 1 << 25


def prove(
    forward: Forward, types: Types, kernel: Kernel, options: Sequence[str], device: jax.Device
) -> list[Result]:
    """With no `options` it tries the plain cases, and otherwise those that show the options."""
    op, arguments = forward.op, forward.arguments(types)
    arrays = {name: arguments[name] for name in op.arrays}
    dtype = leading_dtype(list(arrays.values())) or "float32"
    has_gradient = kernel.backward is not None or op.residual_option in kernel.options
    ran: list[Case] = []
    failed: list[Result] = []

    def reaches(case: Case) -> Collection[str]:
        if failed:
            return ()
        try:
            wrt = case.wrt if has_gradient else ()
            outcome = run_case(dataclasses.replace(case, wrt=wrt), kernel.name, device)
        except PortableFormError:
            return ()
        except Exception as error:  # A kernel or its compiler may raise anything.
            failed.append(Result(kernel.name, {}, problem=f"{case}: {describe(error)}"))
            if is_out_of_memory(error):
                raise TransientError(*failed) from error
            return ()
        if outcome.declined:
            return ()
        ran.append(case)
        if not outcome.passed:
            failed.append(Result(kernel.name, {}, problem=repr(outcome)))
        return case.shows or ()

    try:
        cases = [_like(case, arrays, dtype) for case in table.small_cases(op, dtype)]
    except ValueError:  # `portakern check` says what is wrong with the op's cases.
        cases = []
    if options:
        missed = bool(table.cover(cases, options, kernel.options, reaches))
    else:
        for case in (case for case in cases if not case.shows and len(ran) < _MOST_PLAIN_CASES):
            reaches(case)
        missed = not ran
    if missed and _is_small(arguments):
        reaches(_itself(forward, types, dtype))
    if not (failed or ran):
        raise TransientError
    return failed or [Result(kernel.name, {}, seconds=0)]


def _like(case: Case, arrays: dict[str, Any], dtype: str) -> Case:
    """The case with the call's formats and dtypes, and the portable form as its oracle."""

    def retyped(maker: Any, array: Any) -> Maker:
        def make(draw: Draw) -> Any:
            made = maker(draw) if callable(maker) else maker
            if is_quantized(array) and np.ndim(made) >= 2:
                return Quantized.like(array).maker(*made.shape)(draw)
            if is_quantized(made):
                return weight_of(str(array.dtype), *made.shape, std=made.shape[-2] ** -0.5)(draw)
            return made.astype(array.dtype) if isinstance(made, np.ndarray) else made

        return make

    shared = [name for name in case.arguments if hasattr(arrays.get(name), "shape")]
    makers = {name: retyped(case.arguments[name], arrays[name]) for name in shared}
    floats = [name for name in shared if leading_dtype(arrays[name])]
    wrt = [*floats, *(name for name in case.wrt if name not in shared)] if case.wrt else []
    # A gradient is rounded to the dtype of its own array.
    coarsest = max((jax.numpy.finfo(arrays[name].dtype).eps for name in floats), default=0)
    coarser = max(float(coarsest) / float(jax.numpy.finfo(dtype).eps), 1)
    return dataclasses.replace(
        case,
        oracle=None,
        arguments={**case.arguments, **makers},
        wrt=tuple(wrt),
        roundings=math.ceil(case.roundings * _SLACK * coarser),
        condition=case.condition * _SLACK,
    )


def _is_small(arguments: dict[str, Any]) -> bool:
    elements = sum(math.prod(array.shape) for array in arrays_in(arguments))
    return isinstance(elements, int) and elements <= _MOST_ELEMENTS


def _itself(forward: Forward, types: Types, dtype: str) -> Case:
    """The call with random values, for a kernel that takes none of the small cases."""

    def function(implementation: str | None, **arrays: Any) -> Any:
        leaves, tree = jax.tree.flatten(arrays)
        fresh = dataclasses.replace(
            forward,
            tree=tree,
            required=implementation,
            preferred=registry.preference.value,
            precision=jax.config.jax_default_matmul_precision,
            with_residual=False,
        )
        results = call_p.bind(*leaves, computation=fresh)
        return results[0] if forward.op.residual_option else results

    return examples.case_of(forward.op.name, "call", function, forward.tree.unflatten(types), dtype)
