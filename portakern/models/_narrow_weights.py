"""Refuses to train weights that are in 16 bits only because their file was.

An optimizer's step is mostly smaller than the gap between two such numbers, and is rounded away.
"""

from typing import NoReturn

import jax
import numpy as np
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

_Weight = jax.Array | np.ndarray | QuantizedArray


def _checked(parameter: nnx.Variable, weight: _Weight) -> _Weight:
    if not isinstance(weight, jax.core.Tracer) or weight.dtype.itemsize != 2:
        return weight
    checked: jax.Array = _untrainable_p.bind(weight)
    # `quantize_weights` must see a matrix reach its product, and `accelerate` drops what is unused.
    return checked if weight.ndim == 1 else weight


def refuse_gradient(parameter: nnx.Variable) -> None:
    """For as long as its value is floats of 16 bits."""
    weight = parameter.get_value()
    if not isinstance(weight, QuantizedArray) and weight.dtype.itemsize == 2:
        parameter.set_metadata(on_get_value=_checked)
