"""Refuses to train weights that are in 16 bits only because their file was.

An optimizer's step is mostly smaller than the gap between two such numbers, and is rounded away.
"""

from typing import Any, NoReturn

import jax
from flax import nnx
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from portakern._quant import QuantizedArray

# The identity, which only differentiation notices.
_untrainable_p = Primitive("portakern_untrainable")
_untrainable_p.def_impl(lambda weight: weight)
_untrainable_p.def_abstract_eval(lambda weight: weight)
mlir.register_lowering(_untrainable_p, lambda context, weight: [weight])
batching.defvectorized(_untrainable_p)


def _refuse(weights: tuple[jax.Array], tangents: tuple[jax.Array]) -> NoReturn:
    raise ValueError(
        f"A gradient was taken in a weight that its checkpoint stores as {weights[0].dtype}, which "
        'would round most updates away. Load the model with dtype="float32" to train it, or with '
        f'dtype="{weights[0].dtype}" to train it in 16 bits all the same. To train only adapters, '
        "take the gradient with nnx.DiffState(0, nnx.LoRAParam)."
    )


ad.primitive_jvps[_untrainable_p] = _refuse


class NarrowParam(nnx.Param[Any]):
    """It refuses a gradient for as long as its value is floats of 16 bits."""

    def get_value(self, **options: Any) -> Any:
        weight = super().get_value(**options)
        if not isinstance(weight, jax.core.Tracer) or not is_narrow(weight):
            return weight
        return _untrainable_p.bind(weight)


def is_narrow(weight: jax.Array | jax.core.Tracer | QuantizedArray) -> bool:
    return not isinstance(weight, QuantizedArray) and weight.dtype.itemsize == 2
