"""Checks and conversions that the ops share."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._quant import QuantizedArray

_FLOATS = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16", "float64")))
_INT32 = np.iinfo(np.int32)


def describe(array: Any) -> str:
    """An array's dtype and shape, for an error's message."""
    kind = array.format if isinstance(array, QuantizedArray) else array.dtype
    return f"{kind}{list(array.shape)}"


def as_array(name: str, value: Any) -> Any:
    """Leaves host data on the host, for `jit` to send to the other operands' device."""
    array: Any
    if isinstance(value, jax.Array | np.ndarray):
        array = value
    elif hasattr(value, "__jax_array__") and not isinstance(value, QuantizedArray):
        array = value.__jax_array__()
    else:
        array = (
            np.asarray(value)
            if isinstance(value, numbers.Number | np.generic | list | tuple)
            else None
        )
    if array is None or array.dtype.kind in "OSU":
        raise ValueError(f"{name} must be an array, got {type(value).__name__}.")
    return array


def as_optional_array(name: str, value: Any) -> Any:
    """As `as_array`, but None stays None."""
    return None if value is None else as_array(name, value)


def as_indices(name: str, value: Any, too_wide: int | None = None) -> Any:
    """An array whose integers will not wrap round when JAX narrows them to 32 bits.

    One that does not fit becomes `too_wide`, or else the nearest that does.
    """
    array = as_array(name, value)
    if not would_wrap(array):
        return array
    fits = (array >= _INT32.min) & (array <= _INT32.max)
    nearest = np.where(array < 0, _INT32.min, _INT32.max)
    narrow = np.where(fits, array.astype(np.int32), nearest if too_wide is None else too_wide)
    return narrow.astype(np.int32)


def would_wrap(array: Any) -> bool:
    """Whether these are host integers of which `jit` would drop high bits."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu" or not array.size:
        return False
    narrow = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    return not narrow.min <= array.min() <= array.max() <= narrow.max


def as_weight(name: str, value: Any) -> Any:
    return value if isinstance(value, QuantizedArray) else as_array(name, value)


def as_number(name: str, value: Any, *, minimum: float = -math.inf, strict: bool = False) -> float:
    """A finite number that is known when tracing, at least `minimum` or, if `strict`, above it."""
    known = not isinstance(value, jax.core.Tracer | str | bool) and np.ndim(value) == 0
    try:
        number = float(value) if known and hasattr(value, "__float__") else math.nan
    except OverflowError:
        number = math.inf
    if not math.isfinite(number) or number < minimum or (strict and number == minimum):
        bound = (
            "" if minimum == -math.inf else f" {'above' if strict else 'of at least'} {minimum:g}"
        )
        raise ValueError(f"{name} must be a finite Python number{bound}, got {value!r}.")
    return number


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_ | int):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def as_name(name: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise ValueError(f"{name} must be a name or None, got {value!r}.")
    return value


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_float(name: str, array: Any) -> None:
    if array.dtype not in _FLOATS:
        raise ValueError(
            f"{name} must be float32, bfloat16, float16 or float64, got {describe(array)}."
        )


def check_weight_type(name: str, w: Any) -> None:
    if isinstance(w, QuantizedArray):
        w._check_leaves(name)
    else:
        check_float(name, w)


def check_feature_weights(x: jax.Array, weights: dict[str, jax.Array | None]) -> None:
    for name, weight in weights.items():
        if weight is not None:
            check_float(name, weight)
            if weight.shape != x.shape[-1:]:
                raise ValueError(
                    f"{name} must have shape {x.shape[-1:]}, the last axis of x {x.shape}; "
                    f"got {weight.shape}."
                )


def check_integer(name: str, array: Any) -> None:
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must hold integers, got {describe(array)}.")


def check_shapes(arrays: dict[str, Any], shapes: dict[str, Any], given: str) -> None:
    """`given` describes the arguments that `shapes` follow from. An array may be absent."""
    for name, shape in shapes.items():
        if (array := arrays.get(name)) is not None and array.shape != shape:
            raise ValueError(f"{name} must have shape {shape} for {given}; got {array.shape}.")


def clipped_lengths(lengths: jax.Array | None, tokens: int) -> jax.Array | None:
    """As int32, from 0 to `tokens`."""
    if lengths is None:
        return None
    check_integer("lengths", lengths)
    if lengths.dtype.itemsize >= 4:
        lengths = lengths.clip(0, _INT32.max)
    return lengths.astype(jnp.int32).clip(0, tokens)


def accumulator(*arrays: Any) -> Any:
    """The dtype for sums and statistics: float32 or wider."""
    wide = any(getattr(array, "dtype", None) == jnp.float64 for array in arrays)
    return jnp.float64 if wide else jnp.float32
