"""Stands in for JAX's binding of cuDNN, with its meaning, and NaN wherever it promises nothing.

Like a flash kernel, it multiplies hidden keys by weights of 0, and its backward pass believes the
statistics that it is given.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as binding


def _logits(query, key, bias, q_seqlen, kv_seqlen, scale, variadic_args, mask_type, **others):
    """[B, N, T, S], and the queries [B, 1, T, 1] and keys [B, 1, 1, S] within the lengths."""
    (batch, queries, heads, size), keys = query.shape, key.shape[1]
    window = others["sliding_window_length"]
    assert size % 8 == 0
    assert others["layout"] == binding.AttentionLayout.BTNH.value
    logits = jnp.einsum("btnh,bsnh->bnts", _wide(query, heads), _wide(key, heads)) * scale
    if variadic_args[0]:
        assert (bias.dtype, bias.shape[2:], window) == (query.dtype, (queries, keys), None)
        assert queries % 2 == keys % 2 == 0
        logits += bias
    rows, columns = jnp.ogrid[:queries, :keys]
    asked, filled = jnp.ones((batch, 1, queries, 1), bool), jnp.ones((batch, 1, 1, keys), bool)
    if "PADDING" in mask_type.name:
        assert {(a.shape, a.dtype.name) for a in (q_seqlen, kv_seqlen)} == {((batch,), "int32")}
        q_seqlen, kv_seqlen = (a.reshape(-1, 1, 1, 1) for a in (q_seqlen, kv_seqlen))
        asked, filled = rows < q_seqlen, columns < kv_seqlen
        is_sound = (q_seqlen > 0) & (q_seqlen <= queries) & (kv_seqlen > 0) & (kv_seqlen <= keys)
        asked, filled = asked & is_sound, filled & is_sound
    visible = asked & filled
    if "CAUSAL" in mask_type.name:
        assert queries <= keys
        visible &= columns <= rows
    if window is not None:
        assert "CAUSAL" in mask_type.name
        visible &= columns > rows - window
    return jnp.where(visible, logits, -jnp.inf), asked, filled


def _wide(array, heads):
    return jnp.repeat(array.astype(jnp.float32), heads // array.shape[2], 2)


def _rounded(array, like):
    return array.astype(like.dtype).astype(jnp.float32)


def _forward(query, key, value, is_training, **others):
    logits, _, _ = _logits(query, key, **others)
    stats = jax.nn.logsumexp(logits, -1)
    stats = jnp.where(stats < -1e4, jnp.nan, stats)  # also where the bias alone hides every key
    weights = _rounded(jnp.exp(logits - stats[..., None]), query)
    out = jnp.einsum("bnts,bsnh->btnh", weights, _wide(value, query.shape[2])).astype(query.dtype)
    return [out, stats] if is_training else [out]


def _backward(query, key, value, activation, fwd_output, grad_output, **others):
    assert activation.dtype == jnp.float32
    assert not others["variadic_args"][1]
    logits, asked, filled = _logits(query, key, **others)
    q, k, v, out, d_out = (
        _wide(a, query.shape[2]) for a in (query, key, value, fwd_output, grad_output)
    )
    weights = jnp.exp(logits - activation[..., None])
    d_weights = jnp.einsum("btnh,bsnh->bnts", d_out, v) - (out * d_out).sum(-1).mT[..., None]
    d_logits = _rounded(weights * d_weights, query) * others["scale"]

    def for_keys(factors, rows):
        each = jnp.einsum("bnts,btnh->bsnh", factors, rows)
        summed = each.reshape(*key.shape[:3], -1, each.shape[3]).sum(3)
        return jnp.where(filled[:, 0, 0, :, None, None], summed, jnp.nan)

    d_query = jnp.where(
        asked[:, 0, :, :, None], jnp.einsum("bnts,bsnh->btnh", d_logits, k), jnp.nan
    )
    gradients = d_query, for_keys(d_logits, q), for_keys(_rounded(weights, query), d_out)
    return [gradient.astype(query.dtype) for gradient in gradients]


@contextlib.contextmanager
def installed():
    """Gives the two mocks, which count their calls."""
    with (
        mock.patch.object(binding, "_dot_product_attention_fwd_impl", wraps=_forward) as forward,
        mock.patch.object(binding, "_dot_product_attention_bwd_impl", wraps=_backward) as backward,
    ):
        yield forward, backward
