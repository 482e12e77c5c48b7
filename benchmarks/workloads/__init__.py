"""The catalogue of single calls: the manual's rows in `WORKLOADS`, and other sizes in `SWEEP`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from portakern._quant.formats import FORMATS

from . import attention, forms, layers, products, scans
from .products import COLUMNS, DEPTH
from .workload import Workload

Catalogue = dict[str, Callable[[], Workload]]

WORKLOADS: Catalogue = {
    "causal attention": partial(attention.dense, 2048, 2048, 16, 4, 64),
    "causal attention and gradients": partial(attention.dense, 2048, 2048, 16, 4, 64, True),
    "attention with a causal mask": attention.causal_mask,
    "attention variant: causal ALiBi": attention.alibi,
    "attention variant: T5's bias and gradients": attention.learned_bias,
    "attention variant: dropout and gradients": attention.dropout,
    "short attention, 64 x 64, bias and mask": partial(attention.short, 64, 64, True, True),
    "short attention, 64 x 64, bias": partial(attention.short, 64, 64, True),
    "short attention, 128 x 49, bias": partial(attention.short, 128, 49, True),
    "short attention, 1,024 x 8": partial(attention.short, 1024, 8),
    "decode attention": partial(attention.dense, 1, 8192, 32, 8, 128),
    **{
        f"paged decode attention, {stored}": partial(attention.paged_decoding, stored)
        for stored in ("float32", "bfloat16", "int8")
    },
    "int4 matmul, 1 row": partial(products.int4_matmul, 1),
    "int4 matmul, 16 rows": partial(products.int4_matmul, 16),
    "int4 matmul, 256 rows": partial(products.int4_matmul, 256),
    "bfloat16 matmul, 1 row": partial(products.matmul, 1, DEPTH, COLUMNS, "bfloat16"),
    "bfloat16 matmul, 640 rows": partial(products.matmul, 640, DEPTH, COLUMNS, "bfloat16"),
    "float32 matmul, 2,048 rows": partial(products.matmul, 2048, 2048, 2048),
    "loss and gradients": products.cross_entropy,
    "vmapped loss and gradients": products.mapped_loss,
    "ragged_dot": products.ragged_dot,
    "RMSNorm and gradients": layers.rms_norm,
    "gated_delta_rule, 2,048 tokens": scans.gated_delta_rule,
    "gated_delta_rule and gradients": partial(scans.gated_delta_rule, backward=True),
    "layer: depthwise_conv and gradients": partial(
        layers.depthwise_conv, (8, 56, 56, 96), 7, 1, True
    ),
    "layer: group_norm and gradients": partial(layers.group_norm, (4, 32, 32, 128), True),
    "layer: max pooling and gradients": partial(layers.max_pool, (8, 56, 56, 64), True),
    "layer: linear_scan and gradients": partial(scans.linear_scan, (4, 512, 256), True),
    "layer: selective_scan and gradients": partial(scans.selective_scan, (2, 512, 256), True),
}

_ATTENTION = [
    *((length, length, 16, 4, 64) for length in (2, 7, 33, 200, 1001, 3000)),
    *((1500, 1500, 8, 8, size) for size in (32, 80, 128, 256)),
]
_PRODUCTS = [
    *((rows, size, size + 3) for rows in (1, 3, 40) for size in (8, 67, 301, 1024)),
    *((rows, 4096, 4096) for rows in (1, 5, 16, 257, 2560)),
    *((5000, 33, 17), (50_000, 8, 8), (5000, 200, 100), (64, 20_000, 10), (2048, 576, 1536)),
]
_LAYERS: dict[Callable[..., Workload], list[tuple[Any, ...]]] = {
    layers.rms_norm: [(1, 7), (1, 960), (5000, 9), (33, 1001), (4096, 4096), (13_000, 13_001)],
    layers.depthwise_conv: [
        ((1, 8, 8, 16), 3, 1),
        ((8, 56, 56, 144), 3, 2),
        ((2, 1024, 1024), 4, 1),
        ((8, 7, 7, 768), 7, 1),
        ((8, 56, 56, 96), 7, 1),
        ((80, 56, 56, 96), 7, 1),
    ],
    layers.group_norm: [((1, 8, 8, 32),), ((4, 32, 32, 128),), ((40, 32, 32, 128),)],
    layers.batch_norm: [((2, 8, 8, 16),), ((8, 56, 56, 64),), ((80, 56, 56, 64),)],
    layers.max_pool: [((1, 8, 8, 16),), ((8, 56, 56, 64),), ((80, 56, 56, 64),)],
    scans.linear_scan: [((1, 8, 16),), ((4, 512, 256),), ((4, 5120, 256),)],
    scans.selective_scan: [((1, 8, 16),), ((2, 512, 256),), ((2, 5120, 256),)],
}


def _sweep() -> Iterator[tuple[str, Callable[..., Workload], tuple[Any, ...]]]:
    for sizes in (*_ATTENTION, (6500, 6500, 16, 4, 64)):
        yield "attention", attention.dense, sizes
    for sizes in _ATTENTION:
        yield "attention gradients", attention.dense, (*sizes, True)
    for keys in (5, 130, 1111, 8192, 81_920):
        yield "decode attention", attention.dense, (1, keys, 32, 8, 128)
    for format in ("float32", "bfloat16", "int4"):
        for sizes in _PRODUCTS:
            yield f"matmul {format}", products.matmul, (*sizes, format)
    for format in FORMATS:
        yield "formats", products.matmul, (1, DEPTH, COLUMNS, format)
    for sizes in ((1, 16, 40), (9, 129, 515), (1, 960, 2560), (2048, 576, 1536)):
        yield "gated_mlp", products.gated_mlp, sizes
    for sizes in ((3, 8, 11), (50, 65, 1001), (515, 576, 8191), (2048, 576, 49152)):
        yield "loss", products.cross_entropy, sizes
    for sizes in ((5, 8, 9, 2), (101, 65, 130, 7), (2048, 1024, 512, 32), (20_480, 1024, 512, 32)):
        yield "ragged_dot", products.ragged_dot, sizes
    for make, listed in _LAYERS.items():
        for part, backward in (("forward", False), ("gradients", True)):
            yield from ((f"{make.__name__} {part}", make, (*sizes, backward)) for sizes in listed)
    for shape in ((2048,), (4096, 8), (64, 4096), (640, 4096), (262_144,), (2_621_440,)):
        yield "argsort floats", forms.argsort, (shape,)
    for shape in ((4096,), (40_960,), (409_600,)):
        yield "argsort experts", forms.argsort, (shape, 64)
    for draw in (forms.bernoulli, forms.gaussian):
        for shape in ((8, 1024), (8, 256, 1024), (80, 256, 1024)):
            yield f"random {draw.__name__}", draw, (shape,)


SWEEP: Catalogue = {f"{name} {sizes}": partial(make, *sizes) for name, make, sizes in _sweep()}
