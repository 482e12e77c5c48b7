"""Opens trees that were stored before a weight's codes were named after their format."""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.tree_util import KeyPath

from portakern._quant.array import QuantizedArray

Tree = TypeVar("Tree")

_Leaves = collections.namedtuple(
    "_Leaves", ["codes", "scales", "zero_points", "offsets", "outer_scales", "row_order"]
)


def restore_unlabelled(restore: Callable[[Any], Any], target: Tree, stored: Any = None) -> Tree:
    """Restores a quantized tree that portakern 0.1 stored, which does not record its formats.

    Nothing can check that `target` has the options that the tree was made with. Save the result
    again, and Orbax restores it directly, and refuses a target of another kind.

    Args:
      restore: takes a target and gives the stored tree in its structure, as
        `functools.partial(checkpointer.restore, folder)` does.
      target: any pytree with `QuantizedArray`s in it. Its leaves may be only types.
      stored: the stored tree's types, as `checkpointer.metadata(folder).item_metadata` gives
        them. A weight that is floats there comes back as floats, though `target` quantizes it.

    Returns:
      The stored values, in the structure of `target`.
    """
    if not callable(restore):
        raise ValueError(
            "restore must be a function of a target, such as "
            f"functools.partial(checkpointer.restore, folder); got {restore!r}."
        )

    def is_labelled(node: Any) -> bool:
        return type(node) is QuantizedArray  # A `CompactArray` has always had names of its own.

    def as_stored(path: KeyPath, node: Any) -> Any:
        if not is_labelled(node):
            return node
        if _names(path) in arrays:
            return jax.ShapeDtypeStruct(node.shape, node.dtype)
        return _Leaves(*(getattr(node, name) for name in _Leaves._fields))

    def relabelled(wanted: Any, found: Any) -> Any:
        return wanted._replace(**found._asdict()) if isinstance(found, _Leaves) else found

    # Orbax's metadata holds the tree, and is not one.
    arrays = {
        _names(path) for path, _ in jax.tree.leaves_with_path(getattr(stored, "tree", stored))
    }
    found = restore(jax.tree.map_with_path(as_stored, target, is_leaf=is_labelled))
    return jax.tree.map(relabelled, target, found, is_leaf=is_labelled)  # type: ignore[no-any-return]


def _names(path: KeyPath) -> tuple[str, ...]:
    """The same for an attribute, a key and an index, since Orbax stores all as dicts or lists."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
