"""The native CPU kernels, which `kernels/cpu/` builds."""

import dataclasses
from collections.abc import Sequence

from portakern._backends.cpu import (
    argsort,
    attention,
    cross_entropy,
    decoding,
    delta_rule,
    dense,
    gated_mlp,
    group_norm,
    library,
    matmul,
    norms,
    paged,
    ragged_dot,
    scans,
    windows,
)
from portakern.extend import Backend


def load() -> Backend:
    library.load()
    ops = (argsort, attention, cross_entropy, delta_rule, gated_mlp, ragged_dot)
    kernels = [*(op.KERNEL for op in ops), *norms.KERNELS, *decoding.KERNELS, *paged.KERNELS]
    kernels += [*dense.KERNELS, *group_norm.KERNELS, *scans.KERNELS, *windows.KERNELS]
    kernels += matmul.KERNELS
    return Backend(
        "cpu",
        kernels=[
            dataclasses.replace(kernel, sources=library.sources, compact_scales=True)
            for kernel in kernels
        ],
        properties=lambda device: {"kernel_isa": library.load().instruction_set},
        compute_formats=_compute_formats,
        is_measured=lambda device: library.load().is_measured,
    )


def _compute_formats(op: str, chip: str) -> Sequence[str]:
    if op in ("matmul", "ragged_dot", "linear_cross_entropy"):
        return library.load().fast_formats
    is_fast = op == "dot_product_attention" and "bfloat16" in library.load().fast_formats
    return ["bfloat16"] * is_fast
