"""Runs one case on one kernel and device. It needs no test framework."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch import explain, use
from portakern._quant import QuantizedArray
from portakern._trials.case import Case
from portakern._trials.sums import Sum
from portakern.device._detection import DeviceLike, resolve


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


def run_case(
    case: Case, kernel: str, device: DeviceLike, compiler_options: dict[str, Any] | None = None
) -> Outcome:
    """Compiles the values and the gradients as one program, and compares them with the oracle's."""
    draw = case.draw()
    static = {name: value for name, value in draw.made.items() if not _is_traced(value)}
    call = functools.partial(case.function, **static)
    # An accelerator's default is to multiply float32 in fewer bits.
    precision = None if case.dtype == "bfloat16" else "highest"

    def program(arrays: dict[str, Any], cotangents: list[Any]) -> Any:
        def results_of(varied: dict[str, Any]) -> list[Any]:
            return jax.tree.leaves(call(**arrays | varied, implementation=kernel))

        if not case.wrt:
            return results_of({}), {}
        results, pullback = jax.vjp(results_of, {name: arrays[name] for name in case.wrt})
        pairs = zip(cotangents, results, strict=True)
        return results, pullback([cotangent.astype(r.dtype) for cotangent, r in pairs])[0]

    with (
        use(kernel),
        jax.default_matmul_precision(precision),
        jax.enable_x64(case.dtype == "float64"),
    ):
        put = functools.partial(jax.device_put, device=resolve(device))
        arrays = put({name: value for name, value in draw.made.items() if name not in static})
        records = explain(lambda arrays: call(**arrays, implementation=None), arrays)
        # An op may hand a call over to others, as `gated_mlp` does with rotated weights.
        for record in [record for record in records if record.op == case.op] or records:
            if record.kernel != kernel:
                missing = f"{record.op} has no kernel named {kernel!r}"
                return Outcome(case, declined=record.rejected.get(kernel, missing))

        expected, pullback = case.oracle(**jax.tree.map(_widened, draw.made, is_leaf=_is_quantized))
        expected = expected if isinstance(expected, tuple) else (expected,)
        dtypes = [jnp.dtype(dtype or case.dtype) for dtype in case.result_dtypes]
        cotangents = [
            draw.rng.standard_normal(want.shape).astype(dtype)
            for want, dtype in zip(expected, dtypes, strict=True)
        ]
        spoiled = cotangents[0].copy()
        if case.padding is not None:
            spoiled[case.padding] = np.nan
        inputs = arrays, put([spoiled, *cotangents[1:]])
        compiled = jax.jit(program).lower(*inputs).compile(compiler_options)
        results, gradients = jax.device_get(compiled(*inputs))

    errors = {
        f"result {i}": _error(got, want, dtype)
        for i, (got, want, dtype) in enumerate(zip(results, expected, dtypes, strict=True))
    }
    right = pullback(_widened(cotangents[0])) if case.wrt else {}
    for name in case.wrt:
        errors[f"{name}'s gradient"] = _error(gradients[name], right[name], arrays[name].dtype)
    where = max(errors, key=errors.__getitem__)
    return Outcome(case, errors[where], where, compiled=compiled)


def _is_traced(value: Any) -> bool:
    return any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(value))


def _is_quantized(value: Any) -> bool:
    return isinstance(value, QuantizedArray)


def _widened(value: Any) -> Any:
    is_float = isinstance(value, np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating)
    return value.astype(np.float64) if is_float else value


def _error(got: np.ndarray, want: Sum | np.ndarray, dtype: np.dtype) -> float:
    right, terms = (want.value, want.terms) if isinstance(want, Sum) else (want, np.abs(want))
    if (got.shape, got.dtype) != (right.shape, dtype):
        return math.inf
    got = got.astype(np.float64)
    exact = ~np.isfinite(right) | (terms == 0)
    if not np.array_equal(got[exact], right[exact], equal_nan=True):
        return math.inf
    got, right, terms = got[~exact], right[~exact], terms[~exact]
    if not np.isfinite(got).all():
        return math.inf
    return float(abs(got - right).max() / max(abs(right).max(), terms.max())) if got.size else 0.0
