"""Which of Flax's arguments the kernels can honour. NNX and Linen give them the same names."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen import dtypes as linen_dtypes
from flax.nnx.nn import dtypes as nnx_dtypes

from portakern._ops.arguments import is_integer
from portakern._ops.matmul.rounding import check_compute_format
from portakern._quant.inputs import check_input_format

FLOATS = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16", "float64")))

_PROMOTIONS = (nnx_dtypes.promote_dtype, linen_dtypes.promote_dtype)
# Each of these replaces or reaches into a step that a kernel does by itself.
_DEFAULTS_ONLY: dict[str, tuple[Any, ...]] = {
    **{f"{part}promote_dtype": _PROMOTIONS for part in ("", "qkv_", "out_", "ln_")},
    **{
        f"{part}dot_general": (None, jax.lax.dot_general)
        for part in ("", "qkv_", "out_", "einsum_")
    },
    **{f"{part}dot_general_cls": (None,) for part in ("", "qkv_", "out_")},
    **{
        f"{product}_einsum{kind}": (None,)
        for product in ("qk_attn_weights", "attn_weights_value")
        for kind in ("", "_cls")
    },
    "axis_name": (None,),
    "axis_index_groups": (None,),
}


def objection(arguments: dict[str, Any]) -> str | None:
    """Why the kernels cannot honour these arguments (`vars(layer)`, say), or None."""
    return next(_objections(arguments), None)


def check(arguments: dict[str, Any]) -> None:
    if reason := objection(arguments):
        raise ValueError(f"{reason}. Flax's own layer has no such limit.")
    check_input_format(arguments.get("input_format"))
    check_compute_format(arguments.get("compute_format"))


def _objections(arguments: dict[str, Any]) -> Iterator[str]:
    for name, defaults in _DEFAULTS_ONLY.items():
        if name in arguments and not any(arguments[name] is default for default in defaults):
            yield f"{name} must keep its default, got {arguments[name]!r}"
    for name in ("reduction_axes", "feature_axes"):
        if as_tuple(arguments.get(name, -1)) != (-1,):
            yield f"{name} must be -1, got {arguments[name]!r}"
    if "batch_axis" in arguments:  # elsewhere, `axis` is an attribute of the user's
        axes = as_tuple(arguments.get("axis", -1))
        if axes != tuple(range(-len(axes), 0)):
            yield f"axis must be the last axes in order, as -1 or (-2, -1); got {axes}"
        if arguments["batch_axis"]:
            yield f"batch_axis must be empty, got {arguments['batch_axis']!r}"
    if not arguments.get("force_float32_reductions", True):
        yield "force_float32_reductions must be True, got False"
    for name in ("dtype", "param_dtype", "preferred_element_type"):
        if arguments.get(name) is not None and jnp.dtype(arguments[name]) not in FLOATS:
            got = jnp.dtype(arguments[name])
            yield f"{name} must be float32, bfloat16, float16 or float64, got {got}"
    try:
        precision_name(arguments.get("precision"))
    except ValueError as error:
        yield str(error)


def as_tuple(value: Any) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Iterable) else (value,)


def precision_name(precision: Any) -> str | None:
    """Flax's `precision` as a setting of `jax.default_matmul_precision`, which the ops follow."""
    if precision is None:
        return None
    if isinstance(precision, jax.lax.DotAlgorithmPreset):
        return "default" if precision.name == "DEFAULT" else precision.name
    if isinstance(precision, str) and precision in jax.lax.DotAlgorithmPreset.__members__:
        return precision_name(jax.lax.DotAlgorithmPreset[precision])
    sides = precision if isinstance(precision, tuple | list) else [precision]
    with contextlib.suppress(ValueError, TypeError):
        (level,) = {jax.lax.Precision(side) for side in sides}
        return level.name.lower()
    raise ValueError(
        "precision must be None, a DotAlgorithmPreset, or one level for both operands such as "
        f"'highest'; got {precision!r}"
    )


def precision_scope(name: str | None) -> Any:
    return contextlib.nullcontext() if name is None else jax.default_matmul_precision(name)


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if not is_integer(size) or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}.")
