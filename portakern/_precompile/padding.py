"""Lengthens a batch to a compiled size, and cuts the results back."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from portakern._precompile import rows
from portakern._precompile.signature import Signature, divides, is_traced, placed_on
from portakern._precompile.state import Updated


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
    """Each result's batch axis. Raises unless the real rows are safe from the padding."""
    traced, twin = trace(size), trace(other)
    tree: Any
    results, tree = jax.tree.flatten(traced.out_info)
    others, other_tree = jax.tree.flatten(twin.out_info)
    if tree != other_tree:
        raise ValueError(
            f"pad=True needs results of one structure at every batch size. Got {tree} at "
            f"{size} and {other_tree} at {other}."
        )
    jaxprs, sizes = rows.Pair(traced.jaxpr, twin.jaxpr), rows.Pair(size, other)
    found = rows.results(jaxprs, sizes, leaf_is_batched)
    axes: list[int | None] = []
    for name, own, its_twin, known in zip(
        _names(traced.out_info), results, others, found, strict=True
    ):
        changed = rows.batch_axes(rows.Pair(own, its_twin))
        lengths = [(own.shape[axis], its_twin.shape[axis]) for axis in changed]
        if own.ndim != its_twin.ndim or lengths not in ([], [sizes]):
            raise ValueError(
                f"pad=True cannot cut the padding from {name} of {function}, which is {own.shape} "
                f"at batch size {size} and {its_twin.shape} at {other}. Give it one batch axis, or "
                "pass pad=False."
            )
        if known.fault:
            raise ValueError(
                f"pad=True could change {name} of {function}: {known.fault}. Do that step outside "
                "the function, or pass pad=False."
            )
        axes.append(changed[0] if changed else None)
    return axes


def _names(result: Any) -> list[str]:
    parts = {"result": result}
    if isinstance(result, Updated):
        parts = {"result": result.result, **dict(sorted(result.variables.items()))}
    return [
        name + jax.tree_util.keystr(path)
        for name, part in parts.items()
        for path, _ in jax.tree.leaves_with_path(part)
    ]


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
        index = (*[slice(None)] * axis, np.minimum(np.arange(length), x.shape[axis] - 1))
        if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
            return x.at[index].get(out_sharding=sharding)
        return x[index]

    return jax.jit(resize, out_shardings=sharding)
