"""Attention with the arguments that Flax passes, for NNX and Linen alike."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._ops import arguments as check
from portakern._ops import attention, random_bits
from portakern._ops.attention import checks, mods
from portakern._ops.compute_formats import attend_in
from portakern.nnx import _arguments, _qwix

Mods = dict[str, Callable[..., Any]]


def given_mods(score_mod: Any, mask_mod: Any, position: Any = None) -> Mods:
    """Those that are set. `position` is the first query's, if it follows some in a cache."""
    given = {"score_mod": score_mod, "mask_mod": mask_mod}
    found = {name: mod for name, mod in given.items() if mod is not None}
    if found and _qwix.rounds_attention():
        raise ValueError(
            f"{' and '.join(found)} cannot run under a Qwix rule that rounds activations or "
            "gradients, which needs Flax's own attention. Pass a bias or a mask."
        )

    def shifted(mod: Callable[..., Any], *given: Any) -> Any:
        return mod(*given[:-2], given[-2] + position, given[-1])

    if position is None:
        return found
    return {
        n: functools.partial(shifted, mod) if callable(mod) else mod for n, mod in found.items()
    }


@_qwix.unseen
def attend(
    *,
    query: Any,
    key: Any,
    value: Any,
    bias: Any,
    mask: Any,
    broadcast_dropout: bool,
    dropout_rng: Any,
    dropout_rate: float,
    deterministic: bool,
    dtype: Any,
    precision: Any,
    module: Any,
    is_causal: bool,
    score_mod: Any = None,
    mask_mod: Any = None,
    compute_format: str | None = None,
    **hooks: Any,
) -> jax.Array:
    arrays = {"query": query, "key": key, "value": value, "bias": bias, "mask": mask}
    _arguments.check(
        hooks | {"dtype": dtype, "precision": precision, "compute_format": compute_format}
    )
    if module is not None:
        raise ValueError(
            "sow_weights=True (module=) needs all the attention weights, which these kernels never "
            "form. Set attention_fn to Flax's own dot_product_attention to see them."
        )
    rate = 0.0 if deterministic else check.as_number("dropout_rate", dropout_rate, minimum=0)
    if rate and dropout_rng is None:
        raise ValueError(f"dropout_rate={rate} needs a dropout_rng or deterministic=True.")
    # The functions may capture traced arrays, so they cannot be static arguments.
    given = given_mods(score_mod, mask_mod)
    function: Any = functools.partial(_attend, given=given) if given else _compiled
    with _arguments.precision_scope(_arguments.precision_name(precision)):
        return function(
            {name: check.as_array(name, a) for name, a in arrays.items() if a is not None},
            dropout_rng if rate else None,
            dtype,
            check.as_flag("is_causal", is_causal),
            checks.as_dropout_rate(rate, dropout_rng),
            bool(broadcast_dropout),
            compute_format,
        )


def _attend(
    arrays: dict[str, Any],
    rng: Any,
    dtype: Any,
    is_causal: bool,
    rate: float,
    shared: bool,
    compute_format: str | None,
    given: Mods,
) -> jax.Array:
    tensors = {name: arrays[name] for name in ("query", "key", "value")}
    batch = arrays["query"].shape[:-3]
    if any(a.ndim < 3 or a.shape[:-3] != batch for a in tensors.values()):
        shapes = ", ".join(f"{name} {a.shape}" for name, a in tensors.items())
        raise ValueError(
            "query, key and value must be (*batch, length, heads, head_dim), with the same batch "
            f"dimensions; got {shapes}."
        )
    if dtype is None:
        dtype = jnp.result_type(*tensors.values())
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32
    flat = {n: a.astype(dtype).reshape(math.prod(batch), *a.shape[-3:]) for n, a in tensors.items()}
    if "bias" in arrays:
        flat["bias"] = _one_batch_axis("bias", arrays["bias"], batch)
    if "mask" in arrays:
        flat["mask"] = _one_batch_axis("mask", arrays["mask"].astype(bool), batch)

    (count, queries, heads, _), keys = flat["query"].shape, flat["key"].shape[1]
    dropout = _dropout(rng, rate, (count, heads, queries, keys), shared, dtype) if rate else None

    def run(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> Any:
        options |= {"dropout_mod": dropout, **given}
        return attend_in(compute_format, attention.attend, (query, key, value), **options)

    if not keys or not ("mask" in flat or "mask_mod" in given):
        out = run(**flat, is_causal=is_causal)
    elif not given and (rate or not (is_causal or "bias" in flat)):
        out = run(**_with_empty_rows_shown(checks.normalised(flat), is_causal))
    else:  # Showing those rows would widen a mask or a bias that is only broadcast.
        out, residual = run(**flat, is_causal=is_causal, return_residual=True)
        out = _with_means(out, residual, flat["value"])
    return out.reshape(*batch, *out.shape[1:])


_compiled = jax.jit(
    functools.partial(_attend, given={}), static_argnums=(2, 3, 4, 5, 6), inline=True
)


def _with_empty_rows_shown(arrays: dict[str, Any], is_causal: bool) -> dict[str, Any]:
    """Flax weighs all keys alike for a query that sees none, as a zero query that sees all does."""
    query, mask = arrays["query"], arrays["mask"]
    if is_causal:
        mask &= jnp.tri(query.shape[1], arrays["key"].shape[1], dtype=bool)[None, None]
    empty = ~mask.any(-1, keepdims=True)
    shown = {"query": jnp.where(empty.swapaxes(1, 2), 0, query), "mask": mask | empty}
    if "bias" in arrays:
        shown["bias"] = jnp.where(empty, 0, arrays["bias"])
    return arrays | shown


def _with_means(out: jax.Array, residual: jax.Array, value: jax.Array) -> jax.Array:
    """`out`, with the mean of the values for each query that sees no key."""
    batch, _, heads, width = out.shape
    mean = value.mean(1)[:, :, None]
    mean = jnp.broadcast_to(mean, (batch, value.shape[2], heads // value.shape[2], width))
    return jnp.where(residual[..., None] == -jnp.inf, mean.reshape(batch, 1, heads, width), out)


def _one_batch_axis(name: str, array: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    shape = (1,) * (len(batch) + 3 - array.ndim) + array.shape
    leading, trailing = shape[:-3], shape[-3:]
    if len(leading) != len(batch) or any(
        size not in (1, full) for size, full in zip(leading, batch, strict=True)
    ):
        raise ValueError(
            f"{name} must broadcast to (*{batch}, heads, queries, keys); got {array.shape}."
        )
    if math.prod(leading) == 1:
        return array.reshape(1, *trailing)
    if leading != batch:
        array = jnp.broadcast_to(array, (*batch, *trailing))
    return array.reshape(math.prod(batch), *trailing)


def _dropout(
    rng: jax.Array, rate: float, logits: tuple[int, ...], shared: bool, dtype: Any
) -> mods.Elementwise:
    """The very multiplier that Flax draws, which is one for all sequences and heads if `shared`."""
    shape = (1, 1, *logits[2:]) if shared else logits
    key = rng if jnp.issubdtype(rng.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(rng)
    size, keep = math.prod(shape), 1.0 - rate

    def multiplier(kept: jax.Array) -> jax.Array:
        return jnp.where(kept, 1 / jnp.asarray(keep, dtype), 0)

    width = jnp.finfo(jnp.result_type(float)).bits
    if not random_bits.is_counted(key.dtype, size, width) or random_bits.is_shared(size, logits):
        return mods.Elementwise(multiplier, jax.random.bernoulli(key, keep, shape))

    def drawn(first: jax.Array, second: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
        # JAX's uniform number is the top 23 bits, over 2 ** 23.
        top = random_bits.bits_at(size, first, second, row + column) >> 9
        return multiplier(top < math.ceil(float(np.float32(keep)) * 2**23))

    words = jax.random.key_data(key).reshape(2, 1, 1, 1, 1)
    rows = jnp.arange(math.prod(shape[:3]), dtype=jnp.uint32).reshape(*shape[:3], 1) * shape[3]
    return mods.Elementwise(
        drawn, *words, rows, jnp.arange(shape[3], dtype=jnp.uint32)[None, None, None]
    )
