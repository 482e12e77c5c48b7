"""Runs neighbouring layers of a decoder as one op, since a decoding step's time is its launches.

Each function gives what calling the layers gives. It does just that where one of them is not a
plain layer with a quantized weight, or where the fused op would pass over a user's kernel.
"""

from collections.abc import Sequence
from typing import Any

import jax

from portakern._dispatch import registry
from portakern._dispatch.sharding.shards import mesh_of
from portakern._ops.decoding import PARTS, products
from portakern._quant import QuantizedArray
from portakern.nnx import _qwix
from portakern.nnx._functional import Numerics, value_of
from portakern.nnx._linear import Linear
from portakern.nnx._mlp import GatedMLP
from portakern.nnx._norms import RMSNorm


def may_fuse(*arrays: Any) -> bool:
    """A mesh may split a product's depth, which a norm needs whole and a residual added once."""
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arrays)]
    return mesh_of(types).size <= 1 and not registry.is_customised(PARTS)


def _scale_of(norm: Any, x: jax.Array) -> jax.Array | None:
    """The scale of a plain RMS norm that keeps the dtype of `x`, and otherwise None."""
    if type(norm) is not RMSNorm or (scale := value_of(norm.scale)) is None:
        return None
    return scale if Numerics.of(norm).result_dtype(x, scale) == x.dtype else None


def _are_plain(layers: Sequence[Any], x: jax.Array) -> bool:
    def is_plain(layer: Any) -> bool:
        if type(layer) is not Linear or _qwix.covers(layer):
            return False
        numerics, w = Numerics.of(layer), value_of(layer.kernel)
        return (
            isinstance(w, QuantizedArray)
            and w.view is None
            and (numerics.precision, numerics.preferred_element_type) == (None, None)
            and numerics.result_dtype(x, w, value_of(layer.bias)) == x.dtype
        )

    return (
        all(map(is_plain, layers))
        and len({(layer.input_format, layer.bias is None) for layer in layers}) == 1
        and may_fuse(x, _kernels(layers))
    )


def _kernels(layers: Sequence[Any]) -> list[Any]:
    return [value_of(layer.kernel) for layer in layers]


def _bias(layer: Any, x: jax.Array) -> jax.Array | None:
    return None if layer.bias is None else value_of(layer.bias).astype(x.dtype)


def head_norms(norms: Sequence[Any], heads: jax.Array) -> dict[str, Any]:
    """The options with which `rope_write` does the work of two norms, or none if it cannot."""
    scales = tuple(_scale_of(norm, heads) for norm in norms)
    if any(scale is None for scale in scales) or len({norm.epsilon for norm in norms}) != 1:
        return {}
    return {"norm_scales": scales, "epsilon": float(norms[0].epsilon)}


def qkv_projection(norm: Any, layers: Sequence[Any], x: jax.Array) -> Sequence[jax.Array]:
    """Each of three layers on `norm(x)`. The norm may be None."""
    if norm is not None and _scale_of(norm, x) is None:
        x, norm = norm(x), None
    if not _are_plain(layers, x):
        x = x if norm is None else norm(x)
        return [layer(x) for layer in layers]
    options = {"input_format": layers[0].input_format}
    if norm is not None:
        options |= {"norm_scale": _scale_of(norm, x), "epsilon": float(norm.epsilon)}
    if layers[0].bias is not None:
        options["biases"] = tuple(_bias(layer, x) for layer in layers)
    return products.qkv_projection(x, *_kernels(layers), **options)


def residual_linear(layer: Any, x: jax.Array, residual: jax.Array) -> jax.Array:
    """`residual + layer(x)`."""
    if residual.dtype != x.dtype or not _are_plain([layer], x):
        return residual + layer(x)
    options = {"bias": _bias(layer, x), "input_format": layer.input_format}
    return products.residual_matmul(x, value_of(layer.kernel), residual, **options)


def residual_mlp(norm: Any, mlp: Any, x: jax.Array) -> jax.Array:
    """`x + mlp(norm(x))`."""
    layers = (mlp.gate, mlp.up, mlp.down) if type(mlp) is GatedMLP else ()
    scale = _scale_of(norm, x)
    if scale is None or not _are_plain(layers, x) or mlp.gate.bias is not None:
        return x + mlp(norm(x))
    options = {"activation": mlp.activation, "input_format": mlp.gate.input_format}
    gate, up, down = _kernels(layers)
    return products.residual_gated_mlp(
        x, gate, up, down, scale, epsilon=float(norm.epsilon), **options
    )
