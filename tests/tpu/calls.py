"""Calls of the ops, on types alone, at real models' shapes and at awkward ones."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from tpu.cases import dense

import portakern as pk
from portakern._ops.attention import attend, mods, variants
from portakern._ops.cross_entropy import mean_loss
from portakern._trials.case import Draw

BF16, F32 = "bfloat16", "float32"


@dataclasses.dataclass(frozen=True)
class Example:
    """`kernels` are those that the values and the gradients in `wrt` need."""

    op: object
    arrays: dict
    wrt: tuple
    kernels: set
    precision: str | None = None

    def __call__(self, arrays):
        def result(varied):
            return self.op(**arrays | varied)

        with pk.use("mosaic_tpu"), jax.default_matmul_precision(self.precision):
            if not self.wrt:
                return result({})
            out, pullback = jax.vjp(result, {name: arrays[name] for name in self.wrt})
            return out, pullback(out)


def kernels_in(text):
    """The kernels in a lowered program."""
    return set(re.findall(r'kernel_name = "portakern_(\w+)"', text))


def of(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def weight(kind, *shape, scales=None, parts=(), group_size=None):
    """`kind` is a dtype or a format. `parts` names a quantized weight's optional leaves."""
    if "float" in kind:
        return of(kind, *shape)
    w = jax.eval_shape(lambda w: pk.quantize(w, kind, group_size=group_size), of(F32, *shape))
    *leading, groups, width = w.scales.shape
    scales = scales or w.scales.dtype
    leaves = {
        "scales": of(scales, *leading, groups, width),
        "offsets": of(scales, *leading, groups, width),
        "zero_points": of("int8", *leading, groups, width),
        "outer_scales": of(F32, *leading, 1, width),
    }
    return dataclasses.replace(w, **{name: leaves[name] for name in ("scales", *parts)})


def attention(shape, dtype=BF16, *, trains=True, value_size=None, masks=False, **options):
    batch, queries, keys, heads, key_heads, size = shape
    arrays = {
        "query": of(dtype, batch, queries, heads, size),
        "key": of(dtype, batch, keys, key_heads, size),
        "value": of(dtype, batch, keys, key_heads, value_size or size),
    }
    wrt = tuple(arrays) if trains else ()
    if masks:
        options |= {"local_window_size": (1000, 3), "logits_soft_cap": 30.0}
        arrays |= dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), of("int32", batch))
        arrays["segment_ids"] = of("int32", batch, queries), of("int32", batch, keys)
        arrays["sinks"] = of(F32, heads)
    arrays["query_offset"] = of("int32", batch)
    kernels = {"attention_decode" if queries <= 16 and queries * heads <= 256 else "attention"}
    op = functools.partial(pk.dot_product_attention, is_causal=True, **options)
    return Example(op, arrays, wrt, kernels | ({"attention_backward"} if trains else set()))


def paged(shape, stored=BF16, dtype=BF16, *, page_size=16, value_size=None, **options):
    rows, sequences, width, heads, key_heads, size = shape
    leading = 4096, page_size, key_heads
    leaves = [of(stored, *leading, last) for last in (size, value_size or size)]
    arrays = {
        "query": of(dtype, rows, heads, size),
        "cache": pk.PagedCache(*leaves, *[of(F32, *leading, 1)] * (2 * ("int" in stored))),
        "page_table": of("int32", sequences, width),
        **dict.fromkeys(("lengths", "query_lengths"), of("int32", sequences)),
        "sinks": of(F32, heads),
    }
    return Example(
        functools.partial(pk.paged_attention, **options), arrays, (), {"attention_paged"}
    )


def matmul(shape, kind, dtype=BF16, *, trains=False, **how):
    rows, depth, columns = shape
    arrays = {"x": of(dtype, rows, depth), "w": weight(kind, depth, columns, **how)}
    kernels = {"matmul", "matmul_transposed"} if trains else {"matmul"}
    return Example(pk.matmul, arrays, ("x",) if trains else (), kernels)


def ragged_dot(shape, kind=BF16, dtype=BF16, *, trains=True, **how):
    rows, groups, depth, columns = shape
    arrays = {
        "lhs": of(dtype, rows, depth),
        "rhs": weight(kind, groups, depth, columns, **how),
        "group_sizes": of("int32", groups),
    }
    wrt = ("lhs", "rhs")[: trains * (1 + ("float" in kind))]
    kernels = ("ragged_dot", "ragged_dot_transposed", "ragged_dot_weight_gradient")
    return Example(pk.ragged_dot, arrays, wrt, set(kernels[: 1 + len(wrt)]))


def loss(shape, kind=BF16, dtype=BF16, *, trains=True, tied=False, **options):
    tokens, depth, vocabulary = shape
    w = weight(kind, *((vocabulary, depth) if tied else (depth, vocabulary)))
    arrays = {"x": of(dtype, tokens, depth), "w": w, "labels": of("int32", tokens)}
    wrt = ("x", "w")[: trains * (1 + ("float" in kind))]
    op = functools.partial(mean_loss, transposed=True) if tied else pk.linear_cross_entropy
    kernels = {"cross_entropy", "cross_entropy_gradients"} if trains else {"cross_entropy"}
    return Example(functools.partial(op, **options), arrays, wrt, kernels)


def with_mods(example, **given):
    """Each is a `Variant`, or a function. A trained `score_mod`'s arrays get gradients."""
    given = {n: v if isinstance(v, variants.Variant) else _plain(v) for n, v in given.items()}
    draw = Draw(np.random.default_rng(0), F32, {})
    made = jax.tree.map(lambda a: of(a.dtype, *a.shape), {n: v(draw) for n, v in given.items()})
    function = attend if "dropout_mod" in given else example.op.func

    def op(**arguments):
        for name, variant in given.items():
            arguments[name] = functools.partial(variant.function, arguments[name])
            if name == "dropout_mod":
                arguments[name] = mods.Elementwise(arguments[name], *mods.Index)
        return function(**example.op.keywords, **arguments)

    if example.wrt and "score_mod" in given:
        wrt, kernels = (*example.wrt, "score_mod"), example.kernels | {"attention_sums"}
        example = dataclasses.replace(example, wrt=wrt, kernels=kernels)
    return dataclasses.replace(example, op=op, arrays=example.arrays | made)


def _plain(function):
    return variants.Variant(lambda _, *scalars: function(*scalars), None)


def from_the_start(example):
    """With no `query_offset`, an array that a mod indexes by both positions is read in place."""
    arrays = {name: array for name, array in example.arrays.items() if name != "query_offset"}
    return dataclasses.replace(example, arrays=arrays)


def exactly(example):
    return dataclasses.replace(example, precision="highest")


# Llama 3 8B and Mixtral 8x7B have the same attention and the same MLP shapes.
MODELS = {
    "attention_training": attention((2, 8192, 8192, 32, 8, 128)),
    "attention_decoding": attention((8, 1, 8192, 32, 8, 128), trains=False),
    "paged_decoding": paged((32, 32, 512, 32, 8, 128)),
    "paged_int8_prompts": paged((256, 32, 512, 32, 8, 128), "int8"),
    "int4_decoding": matmul((1, 4096, 14336), "int4"),
    "int8_training": matmul((2048, 14336, 4096), "int8", trains=True),
    "fp8_decoding": matmul((16, 4096, 6144), "fp8"),
    "experts_training": ragged_dot((8192, 8, 4096, 14336)),
    "int4_experts_decoding": ragged_dot((16, 8, 14336, 4096), "int4", trains=False),
    "loss_training": loss((8192, 4096, 128256)),
}

AWKWARD = {
    "attention_odd": attention((3, 25, 131, 10, 2, 17), value_size=7, masks=True),
    "decoding_odd": attention((3, 3, 131, 6, 3, 80), trains=False, value_size=129, masks=True),
    "matmul_odd": matmul(
        (13, 500, 1030), "int4", trains=True, scales="float16", parts=["zero_points"]
    ),
    "paged_odd": paged(
        (37, 3, 5, 9, 3, 80), "uint8", F32, value_size=7, local_window_size=9, logits_soft_cap=3.0
    ),
    "experts_odd": ragged_dot((45, 5, 24, 19)),
    "loss_int4": loss((70, 300, 523), "int4", z_loss=0.1, logits_soft_cap=3.0, reduction="none"),
}

_ALIBI = {"score_mod": variants.alibi(32), "mask_mod": variants.GLOBAL_AND_LOCAL}

WITH_MODS = {
    "buckets_in_documents": with_mods(
        MODELS["attention_training"],
        score_mod=variants.buckets(32),
        mask_mod=variants.documents(2, 8192),
    ),
    "gated_with_dropout": with_mods(
        from_the_start(attention((1, 700, 3000, 3, 1, 17), F32, masks=True)),
        score_mod=variants.gated(1, 700, 3000, 3),
        mask_mod=variants.NEIGHBOURS,
        dropout_mod=variants.bernoulli(1, 3, 700, 3000),
    ),
    "alibi_longest": with_mods(
        attention((1, 1 << 17, 1 << 17, 32, 8, 256)), score_mod=_ALIBI["score_mod"]
    ),
    "dense_mask": with_mods(
        from_the_start(attention((2, 2000, 9000, 4, 2, 64))), mask_mod=dense(4, 2000, 9000)
    ),
    "alibi_decoding": with_mods(MODELS["attention_decoding"], **_ALIBI),
    "gated_decoding_odd": with_mods(
        from_the_start(AWKWARD["decoding_odd"]),
        score_mod=variants.gated(3, 3, 131, 6),
        mask_mod=variants.documents(3, 131),
        dropout_mod=variants.bernoulli(3, 6, 3, 131),
    ),
    "alibi_paged": with_mods(MODELS["paged_int8_prompts"], **_ALIBI),
    "buckets_paged_odd": with_mods(
        AWKWARD["paged_odd"], score_mod=variants.buckets(9), mask_mod=variants.documents(3, 80)
    ),
}

EXTREME = {
    "attention_of_one": attention((1, 1, 1, 1, 1, 1), F32),
    "attention_widest": attention((1, 2000, 50_000, 2, 1, 512), F32, masks=True),
    "attention_most_sequences": attention((32_768, 17, 8, 1, 1, 8)),
    "decoding_largest": attention((2, 16, 70_000, 16, 16, 512), F32, trains=False, masks=True),
    "attention_exact": exactly(attention((1, 100, 100, 1, 1, 64), F32)),
    "paged_of_one": paged((1, 1, 1, 1, 1, 1), F32),
    "paged_largest": paged((64, 8, 64, 256, 16, 1024), F32, F32, page_size=64),
    "paged_longest_pages": paged((64, 8, 64, 256, 16, 512), page_size=256),
    "paged_wide_small_pages": paged((64, 8, 64, 256, 16, 1024), F32, F32),
    "paged_latent": paged((256, 32, 2048, 128, 1, 576)),
    "matmul_of_one": matmul((1, 1, 1), "int4", trains=True),
    "matmul_offsets": matmul((271, 333, 257), "int8", F32, group_size=48, parts=["offsets"]),
    "matmul_one_group": matmul((3, 5000, 1024), "int8", group_size=5000, scales=F32),
    "matmul_nvfp4": matmul((5, 200, 523), "nvfp4", trains=True),
    "matmul_mxfp4": matmul((130, 2880, 288), "mxfp4"),
    "matmul_nf4": exactly(matmul((1025, 4100, 300), "nf4", F32)),
    "experts_mixed": exactly(ragged_dot((1001, 129, 1031, 700), F32, BF16)),
    "experts_fp8": ragged_dot((300, 3, 333, 1030), "fp8_e5m2", F32),
    "experts_most_groups": ragged_dot((64, 32_767, 8, 8)),
    "loss_of_one": loss((1, 1, 1), F32, F32),
    "loss_long_groups": loss((8192, 4096, 32_000), "fp8"),
    "loss_tied": loss((5001, 577, 50257), tied=True),
}
