"""Lengthens a batch to a compiled size, and cuts the results back."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from portakern._precompile.signature import Signature, divides, is_traced, placed_on


def pad_batch(signature: Signature, args: tuple, size: int) -> list[Any]:
    padded = list(args)
    for argnum, (examples, tree) in signature.batched_examples.items():
        padded[argnum] = tree.unflatten(
            _resize(leaf, 0, size, example.sharding)
            for leaf, (_, example) in zip(jax.tree.leaves(args[argnum]), examples, strict=True)
        )
    return padded


def batch_axes(
    function: str,
    trace: Callable[[int], jax.stages.Traced],
    leaf_is_batched: Sequence[bool],
    size: int,
    other: int,
) -> list[int | None]:
    """Each result's batch axis: the one that follows the size. Equal lengths prove nothing."""
    traced = trace(size)
    tree: Any
    results, tree = jax.tree.flatten_with_path(traced.out_info)
    others, other_tree = jax.tree.flatten(trace(other).out_info)
    if tree != other_tree:
        raise ValueError(
            f"pad=True needs results of one structure at every batch size. Got {tree} at "
            f"{size} and {other_tree} at {other}."
        )
    from_batch = _reached(traced.jaxpr.jaxpr, leaf_is_batched)
    axes: list[int | None] = []
    for (path, result), twin, reached in zip(results, others, from_batch, strict=True):
        name = f"result{jax.tree_util.keystr(path)} of {function}"
        lengths = list(zip(result.shape, twin.shape, strict=False))
        changed = [axis for axis, (a, b) in enumerate(lengths) if a != b]
        if result.ndim != twin.ndim or [lengths[i] for i in changed] not in (
            [],
            [(size, other)],
        ):
            raise ValueError(
                f"pad=True cannot cut the padding from {name}, which is {result.shape} at "
                f"batch size {size} and {twin.shape} at {other}. Give it one batch axis, or "
                "pass pad=False."
            )
        if reached and not changed:
            warnings.warn(
                f"The {name} has no batch axis but is computed from the batch, so with "
                "pad=True it may count the padding. Reduce over the batch after the call.",
                RuntimeWarning,
                stacklevel=5,
            )
        axes.append(changed[0] if changed else None)
    return axes


def cut(x: jax.Array, axis: int, length: int) -> jax.Array:
    if is_traced(x):  # Only the unbatched arguments were, as in a gradient for the weights.
        return jax.lax.slice_in_dim(x, 0, length, axis=axis)
    shorter = _resize(x, axis, length, placed_on(x))
    return shorter if isinstance(shorter, jax.Array) else jax.device_put(shorter)


def _resize(x: Any, axis: int, length: int, sharding: Sharding | None) -> Any:
    """Cuts an axis to `length`, or lengthens it with its last entry, which is valid input."""
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    if isinstance(sharding, NamedSharding) and not divides(sharding, shape):
        spec = PartitionSpec(*(None if i == axis else s for i, s in enumerate(sharding.spec)))
        sharding = sharding.update(spec=spec)
    if isinstance(x, jax.Array):
        if not _is_host_readable(x):
            return _resizer(axis, length, sharding)(x)
        sharding = sharding or placed_on(x)
    # Through NumPy nothing is compiled, which is the point of padding.
    resized = np.take(jax.device_get(x), np.arange(length), axis, mode="clip")
    return resized if sharding is None else jax.device_put(resized, sharding)


def _is_host_readable(x: jax.Array) -> bool:
    on_cpu = next(iter(x.devices())).platform == "cpu"
    return on_cpu and x.is_fully_addressable and isinstance(x.dtype, np.dtype)


@functools.lru_cache(maxsize=1024)
def _resizer(axis: int, length: int, sharding: Sharding | None) -> Callable[[jax.Array], Any]:
    def resize(x: jax.Array) -> jax.Array:
        rows = (*[slice(None)] * axis, np.minimum(np.arange(length), x.shape[axis] - 1))
        if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
            return x.at[rows].get(out_sharding=sharding)
        return x[rows]

    return jax.jit(resize, out_shardings=sharding)


def _reached(jaxpr: Any, marked: Sequence[bool]) -> list[bool]:
    """Which outputs may depend on the marked inputs."""
    seen = {id(var) for var, is_marked in zip(jaxpr.invars, marked, strict=True) if is_marked}
    for equation in jaxpr.eqns:
        inputs = [id(var) in seen for var in equation.invars]
        outputs = [any(inputs)] * len(equation.outvars)
        if equation.primitive.name == "jit":
            outputs = _reached(equation.params["jaxpr"].jaxpr, inputs)
        seen.update(id(var) for var, hit in zip(equation.outvars, outputs, strict=True) if hit)
    return [id(var) in seen for var in jaxpr.outvars]
