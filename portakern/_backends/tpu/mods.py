"""Which mods (`score_mod`, `mask_mod`, `dropout_mod`) the kernels take, and what those read."""

import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.tpu import elementwise
from portakern.extend import Mod

SCORE, MASK, DROPOUT = NAMES = "score_mod", "mask_mod", "dropout_mod"
STATES_PER_WORD = 16  # In scalar memory, two bits say how much of a block a mask shows.


class Varies(enum.Enum):
    """What a value that a mod reads depends on, besides the sequence and the head."""

    ROW = enum.auto()  # the query, or nothing
    COLUMN = enum.auto()
    PAIR = enum.auto()
    DIAGONAL = enum.auto()


def given(options: Mapping[str, Any]) -> dict[str, Mod]:
    return {name: options[name] for name in NAMES if options.get(name) is not None}


def reads_of(mod: Mod) -> list[tuple[Varies, Any]]:
    """The kind of each read, and its operand."""

    def kind(read: Any) -> Varies:
        _, _, queries, keys, *_ = mod.operands[read.operand].shape
        if read.kind == "diagonal":
            return Varies.DIAGONAL
        return Varies.ROW if keys == 1 else Varies.COLUMN if queries == 1 else Varies.PAIR

    return [(kind(read), mod.operands[read.operand]) for read in mod.reads]


def kinds_in(mods: Mapping[str, Mod]) -> list[Varies]:
    return [kind for mod in mods.values() for kind, _ in reads_of(mod)]


def leading_shape(mod: Mod) -> tuple[int, ...]:
    """The sizes of the batch and the heads, or 1 for one that it does not depend on."""
    return jnp.broadcast_shapes((1, 1), *(operand.shape[:2] for operand in mod.operands))


def float_reads(mod: Mod) -> tuple[int, ...]:
    dtypes = (operand.dtype for _, operand in reads_of(mod))
    return tuple(i for i, dtype in enumerate(dtypes) if jnp.issubdtype(dtype, jnp.floating))


def objection(mods: Mapping[str, Mod]) -> str | None:
    for name, mod in mods.items():
        if any(read.kind == "take" for read in mod.reads):
            return (
                f"its {name} cannot index an array by a value that depends on the score, or on "
                "both the query and the key other than through their distance"
            )
        if any(len(mod.operands[r.operand].shape) > 4 for r in mod.reads if r.kind == "element"):
            return f"its {name} cannot read a vector for each logit"
        lacked = next(elementwise.lacking(mod.function.jaxpr), None)
        if name == SCORE and not lacked:
            lacked = next(elementwise.lacking(with_slopes(mod.function, float_reads(mod))), None)
        if lacked:
            return f"its {name} cannot use {lacked}"
    return None


@functools.lru_cache(maxsize=64)
def with_slopes(function: Any, reads: Sequence[int]) -> Any:
    """The jaxpr of a `score_mod`'s result, and of its slopes in the score and in those `reads`."""
    places = (0, *(1 + read for read in reads))

    def differentiated(*inputs: jax.Array) -> list[jax.Array]:
        def result(varied: dict[int, jax.Array]) -> jax.Array:
            return function(*(dict(enumerate(inputs)) | varied).values())[0]

        value, slopes = jax.value_and_grad(result)({i: inputs[i] for i in places})
        return [value, *(slopes[i] for i in places)]

    # As the function itself was traced: for no mesh.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        types = (jax.ShapeDtypeStruct((), each.aval.dtype) for each in function.jaxpr.invars)
        return jax.make_jaxpr(differentiated)(*types).jaxpr
