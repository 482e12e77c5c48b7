"""The native CPU kernels, which `kernels/cpu/` builds."""

import dataclasses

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
    ops = (argsort, attention, cross_entropy, delta_rule, gated_mlp, matmul, ragged_dot)
    kernels = [*(op.KERNEL for op in ops), *norms.KERNELS, *decoding.KERNELS, *paged.KERNELS]
    kernels += [*dense.KERNELS, *group_norm.KERNELS, *scans.KERNELS, *windows.KERNELS]
    return Backend(
        "cpu",
        kernels=[dataclasses.replace(kernel, sources=library.sources) for kernel in kernels],
        properties=lambda device: {"kernel_isa": library.load().instruction_set},
    )
