"""Opens trees that were stored before a weight's codes were named after their format."""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from portakern._quant.array import QuantizedArray

Tree = TypeVar("Tree")

_Leaves = collections.namedtuple(
    "_Leaves", ["codes", "scales", "zero_points", "offsets", "outer_scales", "row_order"]
)


def restore_unlabelled(restore: Callable[[Any], Any], target: Tree) -> Tree:
    """Restores a quantized tree that portakern 0.1 stored, which does not record its formats.

    Nothing can check that `target` has the options that the tree was made with. Save the result
    again, and Orbax restores it directly, and refuses a target of another kind.

    Args:
      restore: takes a target and gives the stored tree in its structure, as
        `functools.partial(checkpointer.restore, folder)` does.
      target: any pytree with `QuantizedArray`s in it. Its leaves may be only types.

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

    def as_stored(node: Any) -> Any:
        return _Leaves(*(getattr(node, n) for n in _Leaves._fields)) if is_labelled(node) else node

    def relabelled(wanted: Any, found: Any) -> Any:
        return wanted._replace(**found._asdict()) if is_labelled(wanted) else found

    stored = restore(jax.tree.map(as_stored, target, is_leaf=is_labelled))
    return jax.tree.map(relabelled, target, stored, is_leaf=is_labelled)  # type: ignore[no-any-return]
