"""The types of a precompiled function's arguments."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Sharding

from portakern import device


class Signature:
    """The examples' types and shardings, at any batch size. Holds none of their data."""

    def __init__(self, examples: tuple, batch_argnums: tuple[int, ...]) -> None:
        if is_traced(examples):
            raise TypeError("examples hold tracers. Call precompile outside jax.jit and the like.")
        leaves = jax.tree.leaves(examples)
        home = next(filter(None, map(placed_on, leaves)), None)
        # As in `jax.jit`, an array that was never placed goes where the others are. If none was,
        # they still stay on the device that they were made on.
        fallback = None
        made_on = {leaf.sharding for leaf in leaves if isinstance(leaf, jax.Array)}
        if home is None and len(made_on) == 1:
            (only,) = made_on
            home = fallback = None if only.device_set == {device.resolve()} else only
        if home is None or isinstance(getattr(home, "mesh", None), AbstractMesh):
            self.devices = [device.resolve()]
        else:
            self.devices = list(home.addressable_devices)
        self._types = jax.tree.map_with_path(
            lambda path, leaf: _type_of(path, leaf, fallback), examples
        )
        self.batched_examples: dict[int, tuple[list, Any]] = {
            argnum: jax.tree.flatten_with_path(self._types[argnum]) for argnum in batch_argnums
        }
        if not self.batched_examples or not all(
            leaves for leaves, _ in self.batched_examples.values()
        ):
            raise ValueError(
                f"batch_argnums must name arguments that hold arrays. Got {batch_argnums}."
            )
        self.cheapest_argnum = min(
            batch_argnums, key=lambda i: self.batched_examples[i][1].num_nodes
        )
        self.leaf_is_batched = [
            argnum in batch_argnums
            for argnum, example in enumerate(self._types)
            for _ in jax.tree.leaves(example)
        ]

    def batched(self, args: tuple) -> list[Any]:
        return [args[argnum] for argnum in self.batched_examples]

    def batched_at(self, size: int) -> dict[int, Any]:
        """The types of the batched arguments at `size`, by position."""
        return {
            argnum: tree.unflatten(_with_batch(argnum, path, leaf, size) for path, leaf in leaves)
            for argnum, (leaves, tree) in self.batched_examples.items()
        }

    def takes(self, size: int) -> bool:
        """Whether the shards of every batched argument divide a batch of `size`."""
        return all(
            divides(leaf.sharding, (size, *leaf.shape[1:]))
            for leaves, _ in self.batched_examples.values()
            for _, leaf in leaves
        )

    def at(self, size: int) -> list[Any]:
        batched = self.batched_at(size)
        return [batched.get(argnum, example) for argnum, example in enumerate(self._types)]

    def size_of(self, args: Sequence[Any]) -> int:
        """The batch size of a call, after checking its batched arguments against the examples."""
        if len(args) != len(self._types):
            raise TypeError(
                f"Expected {len(self._types)} arguments, one for each example. Got {len(args)}."
            )
        first = None
        for argnum, (examples, tree) in self.batched_examples.items():
            leaves, given = jax.tree.flatten(args[argnum])
            if tree != given:
                raise TypeError(f"args[{argnum}] is {given}, but its example is {tree}.")
            for leaf, (path, example) in zip(leaves, examples, strict=True):
                shape = getattr(leaf, "shape", ())
                if not shape or shape[1:] != example.shape[1:]:
                    wanted = ", ".join(map(str, ("batch", *example.shape[1:])))
                    raise TypeError(
                        f"{_leaf_name('args', argnum, path)} has shape {shape}, but was "
                        f"precompiled for ({wanted}). Only the batch size may vary."
                    )
                first = first or (argnum, path, shape[0])
                if shape[0] != first[2]:
                    raise ValueError(
                        f"{_leaf_name('args', argnum, path)} has batch size {shape[0]}, but "
                        f"{_leaf_name('args', *first[:2])} has {first[2]}. They must be equal."
                    )
        assert first is not None
        return first[2]


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _leaf_name(root: str, argnum: int, path: Any) -> str:
    return f"{root}[{argnum}]{jax.tree_util.keystr(path)}"


def placed_on(leaf: Any) -> Sharding | None:
    is_placed = isinstance(leaf, jax.ShapeDtypeStruct) or getattr(leaf, "committed", False)
    return leaf.sharding if is_placed else None


def _type_of(path: Any, leaf: Any, fallback: Sharding | None) -> jax.ShapeDtypeStruct:
    try:
        kind = jax.typeof(leaf)
    except TypeError:
        raise TypeError(
            f"examples{jax.tree_util.keystr(path)} must be an array, a number or a "
            f"jax.ShapeDtypeStruct. Got {leaf!r}; bind a static value with functools.partial."
        ) from None
    sharding = placed_on(leaf) or fallback
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


def _with_batch(argnum: int, path: Any, example: Any, size: int) -> jax.ShapeDtypeStruct:
    if not example.shape:
        raise ValueError(
            f"{_leaf_name('examples', argnum, path)} is a scalar, but every leaf of an argument in "
            "batch_argnums needs the batch as its first axis. Pass it as an argument of its own."
        )
    shape = (size, *example.shape[1:])
    if not divides(example.sharding, shape):
        raise ValueError(
            f"Batch size {size} cannot be split evenly as {_leaf_name('examples', argnum, path)} "
            f"is: {example.sharding}. List multiples of the number of shards in batch_sizes; "
            "pad=True then serves the sizes between them."
        )
    return example.update(shape=shape)


def divides(sharding: Sharding | None, shape: tuple[int, ...]) -> bool:
    try:
        return sharding is None or sharding.shard_shape(shape) is not None
    except ValueError:
        return False
