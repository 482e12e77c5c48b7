"""`pk.quantize_weights`."""

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from portakern._ops.arguments import is_integer
from portakern._quant import QuantizedArray
from portakern._quant.quantize import Recipe
from portakern._quant.selection import checked_patterns, matches
from portakern._quant.view import Folding
from portakern._quantize_weights.calibrate import calibrate
from portakern._quantize_weights.pending import Pending
from portakern._quantize_weights.survey import Uses, survey
from portakern._quantize_weights.trees import Flat, Program

_OPTIONS = list(inspect.signature(Recipe.of).parameters)[1:]
_LEAST_LISTED = 256


def quantize_weights(
    fn: Callable[..., Any],
    weights: Any,
    *args: Any,
    format: str,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    calibration: Iterable[tuple[Any, ...]] | None = None,
    **quantize_options: Any,
) -> Any:
    """Quantizes each weight that `fn(weights, *args)` multiplies or convolves by, or looks up in.

    The function's trace shows which axes each weight contracts, and the groups that share a scale
    run along those. Pass the result to `pk.accelerate(fn)`. A warning lists each matrix that stays
    floats, and why.

    >>> fn = lambda weights, x: jnp.einsum("td,ndh->tnh", x, weights["q"]) + weights["bias"]
    >>> weights, x = {"q": jnp.ones((2, 64, 8)), "bias": jnp.zeros(8)}, jnp.ones((3, 64))
    >>> packed = pk.quantize_weights(fn, weights, x, format="int4")
    >>> packed["q"], pk.accelerate(fn)(packed, x).shape
    (QuantizedArray(int4[2, 64, 8], group_size=32), (3, 2, 8))

    Args:
      fn: a function that `jax.jit` could trace.
      weights: a pytree, or a module of NNX or Equinox. It is not changed. If it holds
        `jax.ShapeDtypeStruct`s, so does the result, which is then a target for Orbax.
      *args: examples of the other arguments. Of the arrays among them, only the types matter.
      format: as in `pk.quantize`.
      include: one or more shell-style patterns over dotted paths, such as "layers.*.mlp". One that
        matches a part of the tree matches all inside it. None is every weight.
      exclude: likewise; it wins over `include`.
      calibration: tuples like `args`, of real inputs. The codes are then chosen so that each
        product's result changes least on those, by GPTQ. None rounds each value to the nearest.
      **quantize_options: `group_size`, `zero_point`, `second_level` and `rotation`, as in
        `pk.quantize`.

    Returns:
      The same tree, in which each such weight is a `QuantizedArray` of the same shape.

    Raises:
      ValueError: if a pattern matches no such weight, if nothing would be quantized, or if a weight
        or its input holds NaN or infinity.
    """
    if not callable(fn):
        raise ValueError(f"fn must be a function, got {type(fn).__name__}.")
    for name in quantize_options.keys() - _OPTIONS:
        raise TypeError(
            f"quantize_weights got the option {name!r}, but takes only {', '.join(_OPTIONS)}. "
            "Give `input_format` to pk.accelerate, and bind keyword arguments of fn with a lambda."
        )
    recipe = Recipe.of(format, **quantize_options)
    batches = None if calibration is None else _checked_batches(calibration, len(args))
    flat = Flat(weights)
    leaves = list(flat.arrays)
    for index, folding in _chosen(fn, flat, Flat(args), recipe, include, exclude).items():
        name, array = flat.paths[index] or "weights", flat.arrays[index]
        leaves[index] = Pending(name, array, folding, recipe, lambda array=array: array)  # type: ignore[misc]
    if batches is not None:
        _check_concrete(flat.arrays, "weights")
        calibrate(fn, flat.rebuilt(leaves), batches)
    return flat.rebuilt([_finished(x) if isinstance(x, Pending) else x for x in leaves])


def _chosen(
    fn: Callable[..., Any], weights: Flat, args: Flat, recipe: Recipe, include: Any, exclude: Any
) -> dict[int, Folding]:
    """The folding of each array that is to be quantized, by its index."""
    wanted = [
        not isinstance(x, QuantizedArray) and jnp.issubdtype(x.dtype, jnp.floating) and not is_state
        for x, is_state in zip(weights.arrays, weights.is_state, strict=True)
    ]
    surveyed = survey(Program(fn, weights).graph(args), wanted + [False] * len(args.arrays))
    verdicts = {i: _verdict(uses, recipe) for i, uses in enumerate(surveyed) if uses}
    found = {i: verdict for i, verdict in verdicts.items() if isinstance(verdict, Folding)}
    left = {
        i: verdict
        for i, verdict in verdicts.items()
        if isinstance(verdict, str) and _is_matrix(weights.arrays[i].shape)
    }
    if not found:
        raise ValueError(
            f"fn(weights, *args) multiplies by none of the {sum(wanted)} float arrays in weights, "
            "and looks up rows in none. It must take them from its first argument, and at most "
            f"scale them on the way.{_listed(weights, left)}"
        )
    done = [i for i, x in enumerate(weights.arrays) if isinstance(x, QuantizedArray)]
    paths, others = ([weights.paths[i] for i in each] for each in ((*found, *done), left))
    kept = None if include is None else checked_patterns("include", include, paths, "weight")
    spared = (
        [] if exclude is None else checked_patterns("exclude", exclude, paths + others, "weight")
    )

    def is_asked_for(index: int) -> bool:
        path = weights.paths[index]
        return (kept is None or matches(path, kept)) and not matches(path, spared)

    found = {i: folding for i, folding in found.items() if is_asked_for(i)}
    if not found:
        raise ValueError(f"include={include!r} and exclude={exclude!r} leave no float weight.")
    if left := {i: reason for i, reason in left.items() if is_asked_for(i)}:
        warnings.warn(
            "pk.quantize_weights left these weights as floats. To do that with no warning, name "
            f"them in exclude.{_listed(weights, left)}",
            stacklevel=3,
        )
    return found


def _verdict(uses: Uses, recipe: Recipe) -> Folding | str:
    """How the weight is to be stored, or why it stays floats."""
    folding = uses.folding()
    if folding is None:
        return uses.obstacle or "no result depends on a product with it"
    rows, block = folding.matrix_shape[-2], recipe.rotation
    # A convolution's rows, such as 3 x 3 x 16, seldom suit a block that was chosen for a model's.
    if not uses.is_direct and is_integer(block) and block and rows % block:
        return f"the rotation of {block} does not divide its {rows} rows"
    return folding


def _is_matrix(shape: tuple[int, ...]) -> bool:
    """Nobody expects a bias or a scale to be quantized."""
    return sum(size > 1 for size in shape) > 1 and math.prod(shape) >= _LEAST_LISTED


def _listed(weights: Flat, reasons: dict[int, str]) -> str:
    return "".join(
        f"\n  {weights.paths[i] or 'weights'} {list(weights.arrays[i].shape)}: {reason}"
        for i, reason in reasons.items()
    )


def _checked_batches(calibration: Any, count: int) -> list[tuple[Any, ...]]:
    expected = f"calibration must be an iterable of tuples like args, which has {count} items"
    if not isinstance(calibration, Iterable):
        raise ValueError(f"{expected}; got {type(calibration).__name__}.")
    batches = []
    for batch in calibration:
        if not isinstance(batch, tuple | list):
            got = type(batch).__name__
            raise ValueError(f"{expected}, as in [(tokens,), ...]; one of its items is a {got}.")
        if len(batch) != count:
            raise ValueError(f"{expected}; one of its tuples has {len(batch)}.")
        _check_concrete(Flat(batch).arrays, "calibration")
        batches.append(tuple(batch))
    if not batches:
        raise ValueError(f"{expected}; it is empty.")
    return batches


def _check_concrete(arrays: list[Any], name: str) -> None:
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in jax.tree.leaves(arrays)):
        raise ValueError(
            f"Calibration needs the values in {name}, so it cannot run on types or under jit or "
            "eval_shape. Without it the result has the same types."
        )


def _finished(weight: Pending) -> QuantizedArray:
    """It is sharded as the floats were if it can be, and otherwise replicated."""
    floats = weight.type
    if isinstance(floats, jax.ShapeDtypeStruct):

        def rounded(w: jax.Array) -> QuantizedArray:
            return Pending(weight.name, w, weight.folding, weight.recipe, lambda: w).as_weight()

        quantized = jax.eval_shape(rounded, jax.ShapeDtypeStruct(floats.shape, floats.dtype))
    else:
        quantized = weight.as_weight()
    sharding = None if isinstance(floats, jax.core.Tracer) else getattr(floats, "sharding", None)
    if sharding is None:
        return quantized
    whole = sharding.update(spec=PartitionSpec()) if type(sharding) is NamedSharding else sharding
    shardings = jax.tree.map(lambda _: whole, quantized)
    with contextlib.suppress(ValueError):
        shardings = quantized.leaf_shardings(sharding)
    if isinstance(floats, jax.ShapeDtypeStruct):
        return jax.tree.map(lambda x, s: x.update(sharding=s), quantized, shardings)
    return jax.device_put(quantized, shardings) if floats.committed else quantized
