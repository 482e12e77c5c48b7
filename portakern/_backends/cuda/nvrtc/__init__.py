"""The `cuda` kernels: the sources in `kernels/cuda/`, compiled by NVRTC for each shape of call."""

from portakern._backends.cuda.nvrtc import attention, fused, launcher, matmul, paged, rope_write

__all__ = ["KERNELS", "launcher"]

KERNELS = (attention.KERNEL, paged.KERNEL, rope_write.KERNEL, *matmul.KERNELS, *fused.KERNELS)
