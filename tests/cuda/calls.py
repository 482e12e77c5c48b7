"""The calls to compile: those of Llama-8B and Mixtral, and awkward ones."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from every_operation import every_operation

import portakern as pk


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mod:
    """A `score_mod` or a `mask_mod` is `make(*arrays)`."""

    make: Any = dataclasses.field(metadata={"static": True})
    arrays: tuple[Any, ...] = ()


@dataclasses.dataclass(frozen=True)
class Call:
    """`arguments` holds types and static values. The gradients in `wrt` are compiled too."""

    op: str
    arguments: dict[str, Any]
    programs: set[str]
    wrt: tuple[str, ...] = ()
    x64: bool = False

    def build(self, kernel):
        arguments = {k: v() if callable(v) else v for k, v in self.arguments.items()}
        types = {k: v for k, v in arguments.items() if _is_typed(v)}

        def function(arrays):
            def op(varied):
                given = arguments | arrays | varied
                mods = {k: v.make(*v.arrays) for k, v in given.items() if isinstance(v, Mod)}
                return getattr(pk, self.op)(**given | mods, implementation=kernel)

            if not self.wrt:
                return op({})
            result, pullback = jax.vjp(op, {name: arrays[name] for name in self.wrt})
            return result, pullback(result)

        return function, types


def _is_typed(value):
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(value))


def of(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def ints(*shape):
    return of(*shape, dtype="int32")


def _quantized(shape, format, group_size, shift=None):
    w = jax.eval_shape(lambda w: pk.quantize(w, format, group_size=group_size), of(*shape))
    if shift is None:
        return w
    dtype = "int8" if shift == "zero_points" else "float16"
    return dataclasses.replace(w, **{shift: of(*w.scales.shape, dtype=dtype)})


def weight(shape, format, group_size=None, shift=None):
    return functools.partial(_quantized, shape, format, group_size, shift)


def attention(shape, programs, dtype="bfloat16", value_size=None, x64=False, wrt=(), **options):
    """`shape` is (batch, queries, keys, heads, key heads, head size)."""
    batch, queries, keys, heads, key_heads, size = shape
    arrays = {
        "query": of(batch, queries, heads, size, dtype=dtype),
        "key": of(batch, keys, key_heads, size, dtype=dtype),
        "value": of(batch, keys, key_heads, value_size or size, dtype=dtype),
    }
    wrt = (*arrays, *wrt) if len(programs) > 1 else ()
    return Call("dot_product_attention", arrays | options, programs, wrt, x64)


def matmul(rows, shape, format, *how, x64=False):
    arguments = {"x": of(rows, shape[0]), "w": weight(shape, format, *how)}
    return Call("matmul", arguments, {f"{format}_product"}, x64=x64)


def ragged_dot(rows, shape, format=None, dtype="bfloat16", x64=False):
    arguments = {"lhs": of(rows, shape[1], dtype=dtype), "group_sizes": ints(shape[0])}
    if format:
        return Call("ragged_dot", arguments | {"rhs": weight(shape, format)}, {f"{format}_product"})
    return Call(
        "ragged_dot", arguments | {"rhs": of(*shape, dtype=dtype)}, RAGGED, ("lhs", "rhs"), x64
    )


def gated_mlp(rows, size, hidden, format):
    shapes = {"gate": (size, hidden), "up": (size, hidden), "down": (hidden, size)}
    weights = {name: weight(shape, format) for name, shape in shapes.items()}
    return Call("gated_mlp", {"x": of(rows, size)} | weights, {f"{format}_product"})


def _cache(sizes, format):
    return jax.eval_shape(
        lambda: pk.PagedCache.empty(*sizes, device="cpu", dtype="bfloat16", format=format)
    )


def paged(tokens, sequences, heads=(32, 8, 128), page_size=16, format=None, **options):
    """`heads` is (heads, key heads, head size)."""
    sizes = 4096, page_size, *heads[1:]
    arguments = {
        "query": of(tokens, heads[0], heads[2]),
        "cache": functools.partial(_cache, sizes, format),
        "page_table": ints(sequences, 256),
        "lengths": ints(sequences),
        "query_lengths": ints(sequences),
    }
    return Call("paged_attention", arguments | options, {"paged_attention"})


def _alibi(slopes):
    return lambda score, b, h, q, k: score + slopes[h] * (k - q)


def _buckets(table):
    return lambda score, b, h, q, k: score + table[jnp.clip(abs(k - q) // 8, 0, 31), h]


def _documents(ids):
    return lambda b, h, q, k: (ids[b, q] == ids[b, k]) & (k <= q)


def _every_operation():
    """Mosaic GPU has no `pow` or `log1p`."""
    return functools.partial(every_operation, roots=(jnp.log, jnp.sqrt, jax.lax.rsqrt))


def _every_option(batch, queries, keys, heads):
    return {
        "is_causal": True,
        "local_window_size": 1000,
        "query_offset": ints(batch),
        "query_seq_lengths": ints(batch),
        "key_value_seq_lengths": ints(batch),
        "logits_soft_cap": 50.0,
        "segment_ids": (ints(batch, queries), ints(batch, keys)),
        "sinks": of(heads),
    }


PREFILL, DECODE = {"attention"}, {"decode_attention"}
GRADIENTS = {"attention_query_gradient", "attention_key_value_gradient"}
WIDE_GRADIENTS = {f"attention_{name}_gradient" for name in ("query", "key", "value")}
RAGGED = {"ragged_dot", "ragged_dot_transposed", "ragged_dot_weight_gradient"}
_TRAINING, _KEY = (2, 4096, 4096, 32, 8, 128), jax.eval_shape(jax.random.key, 0)
_UP, _DOWN = (4096, 14336), (14336, 4096)

# The two models have the same attention and the same widths. Mixtral has 8 experts.
MODELS = {
    "causal": attention((2, 4096, 4096, 32, 8, 128), PREFILL | GRADIENTS, is_causal=True),
    "every_option": attention(
        (2, 4096, 4096, 32, 8, 128), PREFILL | GRADIENTS, **_every_option(2, 4096, 4096, 32)
    ),
    "dropout": attention(_TRAINING, PREFILL | WIDE_GRADIENTS, dropout_rate=0.1, dropout_key=_KEY),
    "alibi": attention(
        _TRAINING, PREFILL | WIDE_GRADIENTS, is_causal=True, score_mod=Mod(_alibi, (of(32),))
    ),
    "paged_prompt": paged(2048, 4),
    "paged_int8_prompt": paged(512, 64, format="int8", logits_soft_cap=50.0),
    "decode": attention(
        (4, 1, 8192, 32, 8, 128),
        DECODE,
        is_causal=True,
        query_offset=ints(4),
        key_value_seq_lengths=ints(4),
    ),
    "int4_row": matmul(1, _UP, "int4"),
    "int8_rows": matmul(64, _DOWN, "int8"),
    "int4_batch": matmul(256, _UP, "int4"),
    "fp8_rows": matmul(16, (4096, 128256), "fp8_e4m3"),
    "int4_prompt": matmul(2048, _DOWN, "int4"),
    "int8_prompt": matmul(2048, _UP, "int8"),
    "fp8_prompt": matmul(2048, (4096, 1024), "fp8_e4m3"),
    "int4_mlp": gated_mlp(1, *_UP, "int4"),
    "experts": ragged_dot(8192, (8, *_UP)),
    "int4_experts_step": ragged_dot(2, (8, *_DOWN), "int4"),
    "int4_experts_prompt": ragged_dot(8192, (8, *_UP), "int4"),
}

AWKWARD = {
    "one_token": attention((1, 1, 1, 1, 1, 1), DECODE | GRADIENTS, "float16", x64=True),
    "odd_lengths": attention(
        (3, 131, 77, 6, 2, 24), PREFILL, x64=True, **_every_option(3, 131, 77, 6)
    ),
    "widest_heads": attention(
        (1, 65, 97, 3, 3, 256),
        PREFILL | WIDE_GRADIENTS,
        value_size=129,
        segment_ids=(ints(1, 65), ints(1, 97)),
    ),
    "heads_of_192": attention((1, 300, 300, 2, 1, 192), PREFILL | WIDE_GRADIENTS, "float16"),
    "wide_decode": attention((3, 3, 4092, 14, 2, 256), DECODE, **_every_option(3, 3, 4092, 14)),
    "bias_and_mask": attention(
        (3, 131, 77, 6, 2, 24),
        PREFILL | GRADIENTS,
        wrt=("bias",),
        x64=True,
        bias=of(6, 1, 77),
        mask=of(3, 1, 131, 77, dtype="bool"),
    ),
    "buckets_in_documents": attention(
        _TRAINING,
        PREFILL | WIDE_GRADIENTS,
        wrt=("score_mod",),
        score_mod=Mod(_buckets, (of(32, 32, dtype="float32"),)),
        mask_mod=Mod(_documents, (ints(2, 4096),)),
    ),
    "every_operation": attention(
        (1, 131, 77, 2, 2, 64), PREFILL | GRADIENTS, score_mod=Mod(_every_operation)
    ),
    "odd_pages": paged(77, 3, (6, 2, 40), 3, "fp8", score_mod=Mod(_alibi, (of(6),))),
    "wide_pages": paged(77, 3, (2, 2, 256)),
    "tiny_weight": matmul(3, (5, 3), "int4", x64=True),
    "odd_groups": matmul(271, (333, 257), "int8", 48, "zero_points"),
    "one_group": matmul(13, (1100, 1030), "int4", 1100, "offsets"),
    "nf4": matmul(37, (150, 45), "nf4"),
    "nvfp4": matmul(70, (2000, 130), "nvfp4"),
    "mxfp8": matmul(1, (300, 130), "mxfp8"),
    "e5m2": matmul(9, (300, 130), "fp8_e5m2"),
    "tiny_experts": ragged_dot(1, (31, 5, 3), dtype="float16", x64=True),
    "odd_experts": ragged_dot(700, (3, 130, 321)),
    "odd_mxfp4_experts": ragged_dot(45, (5, 150, 45), "mxfp4"),
}
