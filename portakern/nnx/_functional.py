"""What the dense layers, embeddings and norms compute, for NNX and Linen alike.

Each function is jitted, so that an eager call makes its constants on its operands' device and
sends NumPy inputs straight there.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from portakern._dispatch.sharding.shards import mesh_of
from portakern._ops.arguments import as_indices
from portakern._ops.compute_formats import format_for
from portakern._ops.gated_mlp import gated_mlp
from portakern._ops.matmul import matmul, matmul_transposed
from portakern._ops.norms import layer_norm, rms_norm
from portakern._quant import QuantizedArray
from portakern.nnx import _arguments


@dataclasses.dataclass(frozen=True)
class Numerics:
    """The arguments of a layer that say how it computes."""

    dtype: Any
    param_dtype: Any
    precision: str | None
    preferred_element_type: Any
    input_format: str | None
    compute_format: str | None

    @classmethod
    def of(cls, layer: Any) -> "Numerics":
        """Checks at each call, because attributes can be set after construction."""
        arguments = vars(layer)
        _arguments.check(arguments)
        return cls(
            layer.dtype,
            layer.param_dtype,
            _arguments.precision_name(arguments.get("precision")),
            arguments.get("preferred_element_type"),
            arguments.get("input_format"),
            arguments.get("compute_format"),
        )

    def formats(self, op: str, x: jax.Array, *weights: Any) -> dict[str, Any]:
        """The op's two options."""
        chosen = format_for(self.compute_format, op, x, *weights)
        return {"input_format": self.input_format, "compute_format": chosen}

    def result_dtype(self, *operands: Any) -> Any:
        """Flax's promotion. A quantized weight counts as the floats that it stands for."""
        if self.dtype is not None:
            return jax.dtypes.canonicalize_dtype(self.dtype)
        present = (operand for operand in operands if operand is not None)
        dtype = jnp.result_type(
            *(self.param_dtype if isinstance(a, QuantizedArray) else a for a in present)
        )
        return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.dtype(jnp.float32)


def narrowed(weight: Any, dtype: Any) -> Any:
    """Rounds a weight to `dtype` as Flax does, but leaves widening to the kernel."""
    if isinstance(weight, QuantizedArray):
        return weight
    exact = weight.dtype in _arguments.FLOATS and weight.dtype.itemsize < dtype.itemsize
    return weight if exact else weight.astype(dtype)


@functools.partial(jax.jit, static_argnums=(0, 4, 5), inline=True)
def project(
    numerics: Numerics,
    x: Any,
    kernel: Any,
    bias: Any,
    in_shape: tuple[int, ...] | None = None,
    out_shape: tuple[int, ...] = (),
) -> jax.Array:
    """`x @ kernel + bias`. With shapes, from features `in_shape` to features `out_shape`."""
    dtype = numerics.result_dtype(x, kernel, bias)
    expected = kernel.shape[:1] if in_shape is None else in_shape
    leading = x.shape[: -len(expected)]
    if x.shape[len(leading) :] != expected:
        raise ValueError(f"inputs must end in the layer's features, {expected}; got {x.shape}.")
    x, kernel = x.astype(dtype), narrowed(kernel, dtype)
    if in_shape is not None:
        x = x.reshape(*leading, math.prod(in_shape))
        if not isinstance(kernel, QuantizedArray):
            kernel = kernel.reshape(math.prod(in_shape), math.prod(out_shape))
    wanted = numerics.preferred_element_type or dtype
    with _arguments.precision_scope(numerics.precision):
        x = x.astype(jnp.promote_types(dtype, wanted))
        y = matmul(x, kernel, **numerics.formats("matmul", x, kernel)).astype(wanted)
    if in_shape is not None:
        y = y.reshape(*leading, *out_shape)
    return y if bias is None else y + jax.lax.broadcast_to_rank(bias.astype(dtype), y.ndim)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def gated(numerics: Numerics, activation: str, x: Any, *kernels: Any) -> jax.Array:
    dtype = numerics.result_dtype(x, *kernels)
    arrays = x.astype(dtype), *(narrowed(kernel, dtype) for kernel in kernels)
    with _arguments.precision_scope(numerics.precision):
        return gated_mlp(*arrays, activation=activation, **numerics.formats("matmul", *arrays))


def look_up(numerics: Numerics, table: Any, ids: Any, out_sharding: Any = None) -> jax.Array:
    return _look_up(numerics, table, as_indices("inputs", ids), out_sharding)


@functools.partial(jax.jit, static_argnums=(0, 3), inline=True)
def _look_up(numerics: Numerics, table: Any, ids: Any, out_sharding: Any) -> jax.Array:
    """Under explicit sharding a gather must be told its result's. By default it is the ids'."""
    mesh = mesh_of([jax.typeof(array) for array in jax.tree.leaves((ids, table))])
    if out_sharding is None and mesh.are_all_axes_explicit:
        out_sharding = NamedSharding(mesh, PartitionSpec(*jax.typeof(ids).sharding.spec, None))
    rows: Any = functools.partial(_rows, numerics)
    if out_sharding is not None:
        rows = jax.sharding.auto_axes(rows, out_sharding=out_sharding)
    return rows(table, ids)


def _rows(numerics: Numerics, table: Any, ids: Any) -> jax.Array:
    """As `jnp.take`: a negative id counts from the end, and one out of range gives NaN."""
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"inputs must hold integer ids, got {ids.dtype}{list(ids.shape)}.")
    quantized = isinstance(table, QuantizedArray)
    if quantized:
        table._check_leaves("embedding")
    count = table.shape[1] if quantized else table.shape[0]
    if ids.dtype.itemsize < 4:  # too narrow to hold `count`
        ids = ids.astype(jnp.int32)
    if count == 1:  # Flax gives the only row for any id
        ids = jnp.zeros_like(ids)
    ids = jnp.where(ids < 0, ids + count, ids)
    known = (ids >= 0) & (ids < count)
    if quantized:
        rows = jnp.where(known[..., None], table._columns(jnp.where(known, ids, 0)), jnp.nan)
    else:
        rows = jnp.take(table, jnp.where(known, ids, count), axis=0)  # it drops high bits
    return rows.astype(numerics.result_dtype(table))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def attend(numerics: Numerics, table: Any, query: Any) -> jax.Array:
    dtype = numerics.result_dtype(query, table)
    product = matmul if isinstance(table, QuantizedArray) else matmul_transposed
    arrays = query.astype(dtype), narrowed(table, dtype)
    return product(*arrays, **numerics.formats("matmul", *arrays))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def normalise(
    numerics: Numerics, epsilon: float, centred: bool, x: Any, scale: Any, bias: Any, mask: Any
) -> jax.Array:
    dtype = numerics.result_dtype(x, scale, bias)
    x = x.astype(jnp.promote_types(x.dtype, dtype))
    if mask is not None:
        return _masked_norm(x, scale, bias, mask != 0, epsilon, centred).astype(dtype)
    if centred:
        return layer_norm(x, scale, bias, epsilon=epsilon).astype(dtype)
    return rms_norm(x, scale, epsilon=epsilon).astype(dtype)


def _masked_norm(x: Any, scale: Any, bias: Any, mask: Any, epsilon: float, centred: bool) -> Any:
    """The ops take no mask, and `accelerate` cannot tell which layers will be called with one."""
    y = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    if centred:
        y = y - y.mean(-1, keepdims=True, where=mask)
    y = y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True, where=mask) + epsilon)
    y = y if scale is None else y * jax.lax.broadcast_to_rank(scale, y.ndim)
    return y if bias is None else y + jax.lax.broadcast_to_rank(bias, y.ndim)


def resharded(y: jax.Array, out_sharding: Any) -> jax.Array:
    return y if out_sharding is None else jax.reshard(y, out_sharding)


def value_of(variable: Any) -> Any:
    """The value of an NNX variable, if there is one. `variable[...]` would index into it."""
    return variable.get_value() if hasattr(variable, "get_value") else variable
