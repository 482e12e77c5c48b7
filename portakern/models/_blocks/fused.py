"""A product with the norm before it and the residual after it, since a step's time is its launches.

Each function gives what calling the layers gives. It does just that outside generation, where one
of them is not a plain layer with a quantized weight, or where the fused op would pass over a user's
kernel.
"""

import inspect
from collections.abc import Callable, Sequence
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

# Training and calibration want the separate ops, with their own gradients and inputs.
decoding = jax.make_user_context(False)


def may_fuse(*arrays: Any) -> bool:
    """A mesh may split a product's depth, which a norm needs whole and a residual added once."""
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arrays)]
    return decoding.value and mesh_of(types).size <= 1 and not registry.is_customised(PARTS)


def _scale_of(norm: Any, x: jax.Array) -> jax.Array | None:
    """The scale of a plain RMS norm that keeps the dtype of `x`, and otherwise None."""
    if type(norm).__call__ is not RMSNorm.__call__ or (scale := norm._gain()) is None:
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
        decoding.value
        and all(map(is_plain, layers))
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


def project(layers: Sequence[Any], x: jax.Array, *, norm: Any = None) -> Sequence[jax.Array]:
    """Each layer's result for `norm(x)`. In generation, a query, a key and a value are one op."""
    is_fused = len(layers) == 3 and _are_plain(layers, x)
    if norm is not None and not (is_fused and _scale_of(norm, x) is not None):
        x, norm = norm(x), None
    if not is_fused or not _are_plain(layers, x):
        return [layer(x) for layer in layers]
    options = {"input_format": layers[0].input_format}
    if norm is not None:
        options |= {"norm_scale": _scale_of(norm, x), "epsilon": float(norm.epsilon)}
    if layers[0].bias is not None:
        options["biases"] = tuple(_bias(layer, x) for layer in layers)
    return products.qkv_projection(x, *_kernels(layers), **options)


def branch(
    layer: Callable[..., Any], x: jax.Array, *others: Any, norm: Any = None, residual: Any = None
) -> Any:
    """`residual + layer(norm(x), *others)`, in as few ops as can be. Either may be None.

    A layer whose call has a parameter `norm` or `residual` is handed that. With `others`, such as
    the positions and the cache, the layer gives its result and the cache, and so does this.
    """
    if residual is not None and (fused := _fused(layer, x, norm, residual)) is not None:
        return fused
    given, takes = {"norm": norm, "residual": residual}, inspect.signature(layer).parameters
    handed = {name: given.pop(name) for name in list(given) if name in takes}
    result = layer(x if given.get("norm") is None else norm(x), *others, **handed)
    if given.get("residual") is None:
        return result
    return (residual + result[0], *result[1:]) if others else residual + result


def _fused(layer: Any, x: jax.Array, norm: Any, residual: jax.Array) -> jax.Array | None:
    if norm is None and _are_plain([layer], x):
        w, bias = value_of(layer.kernel), _bias(layer, x)
        if (residual.dtype, residual.shape) == (x.dtype, (*x.shape[:-1], w.shape[1])):
            return products.residual_matmul(
                x, w, residual, bias=bias, input_format=layer.input_format
            )
    if type(layer) is not GatedMLP or residual is not x:
        return None
    layers = layer.gate, layer.up, layer.down
    if (
        not _are_plain(layers, x)
        or layer.gate.bias is not None
        or (scale := _scale_of(norm, x)) is None
    ):
        return None
    options = {"activation": layer.activation, "input_format": layer.gate.input_format}
    gate, up, down = _kernels(layers)
    return products.residual_gated_mlp(
        x, gate, up, down, scale, epsilon=float(norm.epsilon), **options
    )
