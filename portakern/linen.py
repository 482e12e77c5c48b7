"""Flax Linen layers on portakern's kernels, with Linen's arguments and parameter names.

They compute what those of `portakern.nnx` do, and have the same limits.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from portakern import _flax  # noqa: F401

# isort: split
from flax import linen as nn
from flax.typing import Initializer

from portakern._ops.arguments import as_optional_array
from portakern._ops.gated_mlp import ACTIVATIONS, check_activation
from portakern._quant import QuantizedArray
from portakern.nnx import _arguments, _experts, _functional, _qwix
from portakern.nnx._attend import attend, given_mods
from portakern.nnx._functional import Numerics

__all__ = [
    "Dense",
    "Embed",
    "GatedMLP",
    "LayerNorm",
    "Linear",
    "MoE",
    "MultiHeadAttention",
    "MultiHeadDotProductAttention",
    "RMSNorm",
    "attention_fn",
]


def attention_fn(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    is_causal: bool = False,
    *,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    compute_format: str | None = None,
) -> jax.Array:
    """`flax.linen.dot_product_attention` on `pk.dot_product_attention`.

    It differs from Flax as `pk.nnx.attention_fn` does. The softmax is always in float32 or wider,
    and the three arguments that replace a product raise.

    >>> x = jnp.ones((3, 5, 2, 4))
    >>> pk.linen.attention_fn(x, x, x, mask=jnp.tril(jnp.ones((5, 5)))).shape
    (3, 5, 2, 4)
    """
    # Linen silently drops what the signature does not name, so it names even what is refused.
    function: Any = functools.partial(
        attend,
        is_causal=is_causal,
        compute_format=compute_format,
        **given_mods(score_mod, mask_mod),
    )
    if _qwix.rounds_attention():
        function = functools.partial(
            nn.dot_product_attention, force_fp32_for_softmax=force_fp32_for_softmax
        )
        if is_causal:
            earlier = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
            mask = earlier if mask is None else jnp.logical_and(mask, earlier)
    return function(
        query=query,
        key=key,
        value=value,
        bias=bias,
        mask=mask,
        broadcast_dropout=broadcast_dropout,
        dropout_rng=dropout_rng,
        dropout_rate=dropout_rate,
        deterministic=deterministic,
        dtype=dtype,
        precision=precision,
        module=module,
        einsum_dot_general=einsum_dot_general,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )


class _Checked(nn.Module):
    """Refuses an argument when the layer is made, and not at its first call."""

    def __post_init__(self) -> None:
        _arguments.check(vars(self))
        super().__post_init__()


def _weight(
    layer: Any, name: str, init: Any, shape: tuple[int, ...], stored: tuple[int, ...] | None = None
) -> Any:
    """A parameter that may be quantized, as `stored`. `param` would check its leaves' shapes."""
    value = nn.meta.unbox(layer.get_variable("params", name))
    if not isinstance(value, QuantizedArray):
        return layer.param(name, init, shape, layer.param_dtype)
    if value.shape != (stored or shape):
        raise ValueError(f"A quantized {name} must have shape {stored or shape}, got {value}.")
    return value


def _left_to_flax(layer: Any, name: str = "kernel") -> bool:
    if not _qwix.covers(layer):
        return False
    if isinstance(nn.meta.unbox(layer.get_variable("params", name)), QuantizedArray):
        raise ValueError(
            f"A Qwix rule covers {'/'.join(layer.path) or 'the model'}, whose {name} is a "
            "QuantizedArray. In Linen, Qwix needs it in floats."
        )
    return True


def _kernel(dense: Any, rows: int) -> Any:
    return _weight(dense, "kernel", dense.kernel_init, (rows, dense.features))


def _vector(layer: Any, name: str, size: int) -> Any:
    """The "bias" or the "scale", if the layer uses it."""
    if not getattr(layer, f"use_{name}", False):
        return None
    return layer.param(name, getattr(layer, f"{name}_init"), (size,), layer.param_dtype)


def _normalise(layer: Any, x: Any, mask: Any, *, centred: bool) -> jax.Array:
    scale, bias = (_vector(layer, name, x.shape[-1]) for name in ("scale", "bias"))
    settings = Numerics.of(layer), float(layer.epsilon), centred
    return _functional.normalise(*settings, x, scale, bias, mask)


class Dense(_Checked, nn.Dense):
    """`flax.linen.Dense` on `pk.matmul`, with the formats of `pk.nnx.Linear`.

    `kernel` may be quantized.

    >>> layer, x = pk.linen.Dense(3), jnp.ones((2, 8))
    >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
    (2, 3)
    """

    input_format: str | None = None
    compute_format: str | None = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(self, inputs: Any) -> jax.Array:
        if _left_to_flax(self):
            return super().__call__(_qwix.rounded(self, None, inputs))
        kernel, bias = _kernel(self, inputs.shape[-1]), _vector(self, "bias", self.features)
        return _functional.project(Numerics.of(self), inputs, kernel, bias)


class Embed(_Checked, nn.Embed):
    """`flax.linen.Embed`. `embedding` may be the `QuantizedArray` of the transposed table."""

    input_format: str | None = None
    compute_format: str | None = dataclasses.field(default=None, kw_only=True)

    def setup(self) -> None:
        shape = (self.num_embeddings, self.features)
        self.embedding = _weight(self, "embedding", self.embedding_init, shape, shape[::-1])

    def __call__(self, inputs: Any) -> jax.Array:
        if _left_to_flax(self, "embedding"):
            return super().__call__(inputs)
        return _functional.look_up(Numerics.of(self), self.embedding, inputs)

    def attend(self, query: Any) -> jax.Array:
        if _left_to_flax(self, "embedding"):
            return super().attend(_qwix.rounded(self, None, query))
        return _functional.attend(Numerics.of(self), self.embedding, query)


class RMSNorm(_Checked, nn.RMSNorm):
    """`flax.linen.RMSNorm` on `pk.rms_norm`."""

    @nn.compact
    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        return _normalise(self, x, mask, centred=False)


class LayerNorm(_Checked, nn.LayerNorm):
    """`flax.linen.LayerNorm` on `pk.layer_norm`."""

    @nn.compact
    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        return _normalise(self, x, mask, centred=True)


def _project_heads(compute_format: str | None, layer: Any, x: Any) -> jax.Array:
    """Stands in for the call of a `DenseGeneral` over the last axes."""
    in_shape = x.shape[-len(_arguments.as_tuple(layer.axis)) :]
    out_shape = _arguments.as_tuple(layer.features)
    parameters = layer.variables["params"]
    kernel, bias = nn.meta.unbox((parameters["kernel"], parameters.get("bias")))
    if kernel.shape != (*in_shape, *out_shape) and not isinstance(kernel, QuantizedArray):
        raise ValueError(
            f"{layer.name}'s kernel must have shape {(*in_shape, *out_shape)}, got {kernel.shape}."
        )
    bias = bias if layer.use_bias else None
    numerics = dataclasses.replace(Numerics.of(layer), compute_format=compute_format)
    return _functional.project(numerics, x, kernel, bias, in_shape, out_shape)


class MultiHeadDotProductAttention(_Checked, nn.MultiHeadDotProductAttention):
    """`flax.linen.MultiHeadDotProductAttention` on `pk.matmul` and `pk.linen.attention_fn`.

    `score_mod` and `mask_mod` are those of `pk.dot_product_attention`. A call may give its own.
    `compute_format` is as in `pk.accelerate`.
    """

    attention_fn: Callable[..., jax.Array] = attention_fn
    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    compute_format: str | None = dataclasses.field(default=None, kw_only=True)

    @nn.nowrap
    def _intercept(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        child = context.module
        if context.method_name == "__call__" and child.parent is self:
            # Until the parameters exist, Flax's own layer runs, and makes them in its own way.
            is_made = type(child) is nn.DenseGeneral and child.has_variable("params", "kernel")
            if is_made and not _left_to_flax(child):
                return _project_heads(self.compute_format, child, *args)
            if type(child) is nn.LayerNorm:
                return _normalise(child, args[0], None, centred=True)
        return method(*args, **kwargs)

    def __call__(
        self,
        *inputs: Any,
        score_mod: Callable[..., Any] | None = None,
        mask_mod: Callable[..., Any] | None = None,
        **options: Any,
    ) -> jax.Array:
        position = self.get_variable("cache", "cache_index") if self.decode else None
        function, mods = self.attention_fn, (score_mod or self.score_mod, mask_mod or self.mask_mod)
        given: dict[str, Any] = given_mods(*mods, position)
        given |= {"compute_format": self.compute_format} if function is attention_fn else {}
        # Flax passes on no other arguments, and names its projections' class inside the call.
        vars(self)["attention_fn"] = functools.partial(function, **given)
        try:
            with nn.intercept_methods(self._intercept):
                return super().__call__(*inputs, **options)
        finally:
            vars(self)["attention_fn"] = function


class _Part(Dense):
    """A `Dense` that can hand its kernel over."""

    @nn.compact
    def weight(self, rows: int) -> Any:
        return _kernel(self, rows)

    def is_plain(self) -> bool:
        return not self.use_bias and not _left_to_flax(self)


class GatedMLP(_Checked):
    """`pk.nnx.GatedMLP` for Linen. Its parameters are those of the `Dense`s gate, up and down.

    >>> layer, x = pk.linen.GatedMLP(hidden_features=32), jnp.ones((2, 8))
    >>> layer.init(jax.random.key(0), x)["params"]["down"]["kernel"].shape
    (32, 8)
    """

    hidden_features: int
    activation: str = "silu"
    use_bias: bool = False
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: Any = None
    kernel_init: Initializer = nn.initializers.lecun_normal()
    bias_init: Initializer = nn.initializers.zeros_init()
    input_format: str | None = None
    compute_format: str | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _arguments.check_sizes(hidden_features=self.hidden_features)
        check_activation(self.activation)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: Any) -> jax.Array:
        features, hidden = x.shape[-1], self.hidden_features
        widths = {"gate": hidden, "up": hidden, "down": features}
        shared = ("dtype", "param_dtype", "precision", "kernel_init", "bias_init", "use_bias")
        options = {n: getattr(self, n) for n in (*shared, "input_format", "compute_format")}
        gate, up, down = (_Part(n, name=name, **options) for name, n in widths.items())
        if all(part.is_plain() for part in (gate, up, down)):
            kernels = gate.weight(features), up.weight(features), down.weight(hidden)
            return _qwix.unseen(_functional.gated)(Numerics.of(self), self.activation, x, *kernels)
        return down(jax.jit(ACTIVATIONS[self.activation])(gate(x)) * up(x))


class MoE(_Checked):
    """`pk.nnx.MoE` for Linen, with the same parameters and `balance_loss`.

    >>> layer, x = pk.linen.MoE(hidden_features=16, num_experts=4, top_k=2), jnp.ones((5, 8))
    >>> layer.apply(layer.init(jax.random.key(0), x), x, method="balance_loss").shape
    ()
    """

    hidden_features: int
    num_experts: int
    top_k: int
    activation: str = "silu"
    normalize_weights: bool = True
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: Any = None
    router_init: Initializer = nn.initializers.lecun_normal()
    expert_init: Initializer = _experts.default_expert_init
    input_format: str | None = None
    compute_format: str | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _arguments.check_sizes(hidden_features=self.hidden_features)
        _experts.check_routing(self.num_experts, self.top_k, self.activation)
        super().__post_init__()

    def setup(self) -> None:
        self.router = Dense(
            self.num_experts,
            use_bias=False,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            precision=self.precision,
            kernel_init=self.router_init,
        )

    @nn.compact
    def __call__(self, x: Any) -> jax.Array:
        widen = (self.num_experts, x.shape[-1], self.hidden_features)
        shapes = {"gate": widen, "up": widen, "down": (widen[0], widen[2], widen[1])}
        experts = tuple(_weight(self, name, self.expert_init, s) for name, s in shapes.items())
        settings = Numerics.of(self), self.activation, self.top_k, self.normalize_weights
        return _qwix.unseen(_experts.mix)(*settings, x, self.router(x), experts)

    def balance_loss(self, x: Any, mask: Any = None) -> jax.Array:
        """As `pk.nnx.MoE.balance_loss`."""
        return _experts.balance_loss(self.top_k, self.router(x), as_optional_array("mask", mask))


Linear = Dense
MultiHeadAttention = MultiHeadDotProductAttention
