"""Which mods (`score_mod`, `mask_mod`, `dropout_mod`) a kernel takes, and their derivatives."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.blockwise import elementwise
from portakern.extend import Mod

SCORE, MASK, DROPOUT = NAMES = "score_mod", "mask_mod", "dropout_mod"


def given(options: Mapping[str, Any]) -> dict[str, Mod]:
    return {name: options[name] for name in NAMES if options.get(name) is not None}


def leading_shape(mod: Mod) -> tuple[int, ...]:
    """The sizes of the batch and the heads, or 1 for one that it does not depend on."""
    return jnp.broadcast_shapes((1, 1), *(operand.shape[:2] for operand in mod.operands))


def float_reads(mod: Mod) -> tuple[int, ...]:
    dtypes = (mod.operands[read.operand].dtype for read in mod.reads)
    return tuple(i for i, dtype in enumerate(dtypes) if jnp.issubdtype(dtype, jnp.floating))


def objection(mods: Mapping[str, Mod], without: Collection[str] = ()) -> str | None:
    """`without` names the primitives that the chip's compiler lacks."""
    for name, mod in mods.items():
        if any(len(mod.operands[r.operand].shape) > 4 for r in mod.reads if r.kind == "element"):
            return f"its {name} cannot read a vector for each logit"
        lacked = next(elementwise.lacking(mod.function.jaxpr, without), None)
        if name == SCORE and not lacked:
            slopes = with_slopes(mod.function, float_reads(mod))
            lacked = next(elementwise.lacking(slopes, without), None)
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
