"""Runs one case on one kernel and device. It needs no test framework."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch import explain, use
from portakern._dispatch.leaves import is_inexact, is_quantized
from portakern._dispatch.registry import PORTABLE
from portakern._dispatch.tuning import verification
from portakern._dispatch.tuning.race import describe, unchecked
from portakern._trials.case import Case, Draw, is_traced
from portakern._trials.sums import Sum
from portakern.device._detection import DeviceLike, is_available, resolve


class PortableFormError(RuntimeError):
    """The portable form could not run a case, which then says nothing of a kernel."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a kernel did on a case.

    Attributes:
      error: the largest of any result or gradient, as a share of its largest right value. It is
        infinite for a wrong type, a stray NaN, or anything but 0 where nothing contributes.
      where: which result or gradient that was.
      declined: the kernel's reason for not taking the case. Then nothing ran, and `error` is NaN.
      compiled: the program that ran.
    """

    case: Case
    error: float = math.nan
    where: str = ""
    declined: str | None = None
    compiled: Any = None

    @property
    def passed(self) -> bool:
        return self.error <= self.case.tolerance

    def __repr__(self) -> str:
        if self.declined:
            return f"{self.case} was declined: {self.declined}"
        return f"{self.case}: error {self.error:.2g} of {self.case.tolerance:.2g} in {self.where}"


@dataclasses.dataclass(frozen=True)
class _Expected:
    """The right results with their dtypes, and the gradients for the cotangents."""

    results: list[tuple[Any, Any]]
    cotangents: list[np.ndarray]
    gradients: Any


def run_case(
    case: Case, kernel: str, device: DeviceLike, compiler_options: dict[str, Any] | None = None
) -> Outcome:
    """Compiles the values and the gradients as one program, and compares them with the oracle's."""
    draw, device = case.draw(), resolve(device)
    with _context(case, kernel):
        call, arrays = _split(case, draw.made, device)
        records = explain(lambda arrays: call(**arrays, implementation=None), arrays)
        # An op may hand a call over to others, as `gated_mlp` does with rotated weights.
        for record in [record for record in records if record.op == case.op] or records:
            if record.kernel != kernel:
                missing = f"{record.op} has no kernel named {kernel!r}"
                return Outcome(case, declined=record.rejected.get(kernel, missing))

        expected = _from_oracle(case, draw) if case.oracle else _from_portable(case, draw, device)
        cotangents = [cotangent.copy() for cotangent in expected.cotangents]
        if case.padding is not None:
            cotangents[0][case.padding] = np.nan
        inputs = arrays, jax.device_put(cotangents, device)
        compiled = _program(case, call, kernel).lower(*inputs).compile(compiler_options)
        results, gradients = jax.device_get(compiled(*inputs))

    errors = {
        f"result {i}": _error(got, want, dtype)
        for i, (got, (want, dtype)) in enumerate(zip(results, expected.results, strict=True))
    }
    for name in case.wrt:
        dtypes = jax.tree.map(lambda array: array.dtype, arrays[name])
        each = jax.tree.map(_error, gradients[name], expected.gradients[name], dtypes)
        errors[f"{name}'s gradient"] = max(jax.tree.leaves(each))
    where = max(errors, key=errors.__getitem__)
    return Outcome(case, errors[where], where, compiled=compiled)


def depends_on(case: Case, option: str, device: jax.Device) -> bool:
    """Whether a kernel that left the option at its default would fail the case."""
    values, draw = dataclasses.replace(case, wrt=()), case.draw()
    others = {name: value for name, value in draw.made.items() if name != option}
    try:
        right = _from_portable(values, draw, device).results
        without = _from_portable(values, dataclasses.replace(draw, made=others), device)
    except PortableFormError:  # It has no default that the op takes.
        return True
    if [dtype for _, dtype in without.results] != [dtype for _, dtype in right]:
        return True
    return any(
        _error(got.value.astype(dtype), want, dtype) > 2 * case.tolerance
        for (got, _), (want, dtype) in zip(without.results, right, strict=True)
    )


@contextlib.contextmanager
def _context(case: Case, kernel: str) -> Iterator[None]:
    with (
        use(kernel),
        verification.waived(),
        # An accelerator's default is to multiply float32 in fewer bits.
        jax.default_matmul_precision(None if case.dtype == "bfloat16" else "highest"),
        jax.enable_x64(case.dtype == "float64"),
        unchecked(),
    ):
        yield


def _split(case: Case, made: dict[str, Any], device: jax.Device) -> tuple[Any, dict[str, Any]]:
    """The call with its static arguments, and the others on the device."""
    static = {name: value for name, value in made.items() if not is_traced(value)}
    arrays = {name: value for name, value in made.items() if name not in static}
    return functools.partial(case.function, **static), jax.device_put(arrays, device)


def _program(case: Case, call: Callable[..., Any], kernel: str) -> Any:
    def program(arrays: dict[str, Any], cotangents: list[Any]) -> Any:
        def results_of(varied: dict[str, Any]) -> tuple[list[Any], list[Any]]:
            results = jax.tree.leaves(call(**arrays | varied, implementation=kernel))
            return list(filter(is_inexact, results)), results

        if not case.wrt:
            return results_of({})[1], {}
        varied = {name: arrays[name] for name in case.wrt}
        floats, pullback, results = jax.vjp(results_of, varied, has_aux=True)
        pairs = zip(cotangents, floats, strict=True)
        return results, pullback([cotangent.astype(r.dtype) for cotangent, r in pairs])[0]

    return jax.jit(program)


def _cotangent(draw: Draw, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.asarray(draw.rng.standard_normal(shape)).astype(dtype)


def _from_oracle(case: Case, draw: Draw) -> _Expected:
    assert case.oracle is not None
    results, pullback = case.oracle(**jax.tree.map(_widened, draw.made, is_leaf=is_quantized))
    dtypes = [jnp.dtype(dtype or case.dtype) for dtype in case.result_dtypes]
    typed = list(zip(results if isinstance(results, tuple) else (results,), dtypes, strict=True))
    cotangents = [_cotangent(draw, want.shape, dtype) for want, dtype in typed]
    return _Expected(typed, cotangents, pullback(_widened(cotangents[0])) if case.wrt else {})


def _from_portable(case: Case, draw: Draw, device: jax.Device) -> _Expected:
    """On the CPU where there is one, so that a fault of the device's compiler shows too."""
    device = resolve("cpu") if is_available("cpu") else device
    try:
        with _context(case, PORTABLE):
            call, arrays = _split(case, draw.made, device)
            types = jax.tree.leaves(
                jax.eval_shape(lambda a: call(**a, implementation=None), arrays)
            )
            cotangents = [_cotangent(draw, t.shape, t.dtype) for t in types if is_inexact(t)]
            inputs = arrays, jax.device_put(cotangents, device)
            results, gradients = jax.device_get(_program(case, call, PORTABLE)(*inputs))
    except Exception as error:  # An op's function, or its compiler, may raise anything.
        raise PortableFormError(f"the portable form failed: {describe(error)}") from error

    def right(array: np.ndarray) -> Sum:
        """Integers must be exact. A float may be off by a share of the largest."""
        value = _widened(array)
        largest = np.abs(value[np.isfinite(value)]).max(initial=0) * is_inexact(array)
        return Sum(value, np.full(array.shape, largest))

    return _Expected(
        [(right(r), r.dtype) for r in results], cotangents, jax.tree.map(right, gradients)
    )


def _widened(value: Any) -> Any:
    is_float = isinstance(value, np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating)
    return value.astype(np.float64) if is_float else value


def _error(got: np.ndarray, want: Sum | np.ndarray, dtype: np.dtype) -> float:
    right, terms = (want.value, want.terms) if isinstance(want, Sum) else (want, np.abs(want))
    if (got.shape, got.dtype) != (right.shape, dtype):
        return math.inf
    got = _widened(np.asarray(got))
    exact = ~np.isfinite(right) | (terms == 0)
    if not np.array_equal(got[exact], right[exact], equal_nan=True):
        return math.inf
    got, right, terms = got[~exact], right[~exact], terms[~exact]
    if not np.isfinite(got).all():
        return math.inf
    return float(abs(got - right).max() / max(abs(right).max(), terms.max())) if got.size else 0.0
