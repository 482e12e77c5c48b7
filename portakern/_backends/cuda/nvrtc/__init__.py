"""The `cuda` kernels: the sources in `kernels/cuda/`, compiled by NVRTC for each shape of call."""

import dataclasses

from portakern._backends.cuda.nvrtc import attention, fused, launcher, matmul, paged, rope_write

__all__ = ["KERNELS", "launcher"]

KERNELS = tuple(
    dataclasses.replace(kernel, sources=launcher.sources)
    for kernel in (
        attention.KERNEL,
        paged.KERNEL,
        rope_write.KERNEL,
        *matmul.KERNELS,
        *fused.KERNELS,
    )
)
