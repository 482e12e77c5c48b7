"""Cases for the decoding ops."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from portakern._dispatch import Op
from portakern._ops.decoding import cache, oracle, products
from portakern._ops.rope_scaling import Scaling
from portakern._trials.case import Case, Maker, normal
from portakern._trials.weights import Kind, Quantized, off_ties, weight_of

_INT4 = ("int4",) * 3
_UNLIKE = ("nf4", Quantized("int3", 16, shift="zero_points"), Quantized("int8", shift="offsets"))
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def _case(op: Op, name: str, arguments: dict[str, Any], roundings: int, results: int = 1) -> Case:
    right, dtypes = getattr(oracle, op.name), (None,) * results
    return Case(op.name, name, op, right, arguments, roundings=roundings, result_dtypes=dtypes)


def _scale(size: int, dtype: str | None = None) -> Maker:
    return normal(size, mean=1, std=0.5, dtype=dtype)


def _several(makers: list[Maker]) -> Maker:
    return lambda draw: tuple(make(draw) for make in makers)


def qkv(
    name: str, shape: tuple[int, ...], kinds: tuple[Kind, ...] = _INT4, **arguments: Any
) -> Case:
    """`shape` is (..., K, the query's columns, the key's). `biases=True` asks for some."""
    *leading, size, wide, narrow = shape
    widths = (wide, narrow, narrow)
    made = {
        role: weight_of(kind, size, width)
        for role, kind, width in zip(("query", "key", "value"), kinds, widths, strict=True)
    }
    if arguments.get("biases"):
        arguments["biases"] = _several(list(map(normal, widths)))
    made |= {"x": normal(*leading, size)} | arguments
    return _case(products.QKV_PROJECTION, name, made, roundings=3, results=3)


def matmul(name: str, shape: tuple[int, ...], kind: Kind = "int4", **arguments: Any) -> Case:
    """`shape` is (..., K, N)."""
    *leading, size, columns = shape
    made = {"w": weight_of(kind, size, columns), "x": normal(*leading, size)}
    made |= {"residual": normal(*leading, columns)} | arguments
    return _case(products.RESIDUAL_MATMUL, name, made, roundings=3)


def mlp(
    name: str, shape: tuple[int, ...], kinds: tuple[Kind, ...] = _INT4, **arguments: Any
) -> Case:
    """`shape` is (..., K, F). The input is small, so that it does not hide the MLP's errors."""
    *leading, size, hidden = shape
    shapes = {"gate": (size, hidden), "up": (size, hidden), "down": (hidden, size)}
    made = {role: weight_of(kind, *shapes[role]) for role, kind in zip(shapes, kinds, strict=True)}
    made |= {"x": normal(*leading, size, std=0.1), "norm_scale": _scale(size)} | arguments
    return _case(products.RESIDUAL_GATED_MLP, name, made, roundings=6)


def write(name: str, shape: tuple[int, ...], rows: tuple[int, ...], **arguments: Any) -> Case:
    """`shape` is (pages, page_size, N, K, H), and `rows` has each token's place."""
    (*pages, heads, key_heads, size), count = shape, len(rows)
    new, held = normal(count, key_heads, size), normal(*pages, key_heads, size)
    made = {"query": normal(count, heads, size), "key": new, "value": new}
    positions = np.arange(count, dtype=np.int32) * 70_001 - 5
    places = {"positions": positions, "places": np.array(rows, np.int32)}
    scaling = Scaling({"rope_theta": 5e5} | arguments.pop("scaling", {}))
    made_all = made | {"keys": held, "values": held, "scaling": scaling} | places | arguments
    return _case(cache.ROPE_WRITE, name, made_all, roundings=2, results=3)


def _small() -> Iterator[Case]:
    wide, square, heads = (2, 128, 128, 64), (2, 128, 128), ((2, 8, 4, 2, 64), (0, 1, 13, 14))
    norm: dict[str, Any] = {"norm_scale": _scale(128)}
    head_norms: dict[str, Any] = {"norm_scales": _several([_scale(64)] * 2)}
    yield from qkv("plain", wide).showing()
    yield from qkv("norm", wide, **norm).showing("norm_scale")
    yield from qkv("epsilon", wide, **norm, epsilon=1.0).showing("norm_scale", "epsilon")
    yield from qkv("biases", wide, biases=True).showing("biases")
    yield from matmul("plain", square).showing()
    yield from matmul("bias", square, bias=normal(128)).showing("bias")
    yield from mlp("plain", square).showing()
    yield from mlp("epsilon", square, epsilon=0.01).showing("epsilon")
    yield from mlp("relu", square, activation="relu").showing("activation")
    yield from write("plain", *heads).showing()
    yield from write("yarn", *heads, scaling=_YARN).showing("scaling")
    yield from write("interleaved", *heads, interleaved=True).showing("interleaved")
    yield from write("norms", *heads, **head_norms).showing("norm_scales")
    yield from write("epsilon", *heads, **head_norms, epsilon=1.0).showing("norm_scales", "epsilon")
    for case, weight, shape in ((qkv, "query", wide), (matmul, "w", square)):
        x = off_ties(2, 128, input_format="int8", weight=weight)
        yield from case("int8_input", shape, x=x, input_format="int8").showing("input_format")


CASES = [
    *qkv("norm_and_biases", (3, 1, 96, 70, 19), norm_scale=_scale(96), biases=True).in_dtypes(),
    *qkv(
        "unlike_formats", (1, 128, 45, 33), _UNLIKE, norm_scale=_scale(128, "float32")
    ).in_dtypes(),
    *qkv("odd_depth", (9, 70, 33, 16), norm_scale=_scale(70), epsilon=0.1).in_dtypes(),
    qkv("float_weights", (5, 24, 19, 7), (None,) * 3),
    *matmul("bias", (3, 2, 70, 45), bias=normal(45)).in_dtypes(),
    *matmul("many_rows", (29, 64, 33), "fp8_e4m3").in_dtypes(),
    *mlp("one_row", (1, 1, 96, 100)).in_dtypes(),
    *mlp("unlike_formats", (11, 70, 48), _UNLIKE, activation="gelu", epsilon=0.01).in_dtypes(),
    *write("one_token", (1, 9, 6, 2, 128), (8,)).in_dtypes(),
    *write(
        "norms_and_wild_places",
        (3, 7, 3, 1, 25),
        (2, 20, 21, -1, -4, -(2**31), 2**31 - 1),
        scaling=_YARN | {"partial_rotary_factor": 0.4},
        interleaved=True,
        norm_scales=_several([_scale(25, "float32")] * 2),
    ).in_dtypes(),
    *_small(),
]
