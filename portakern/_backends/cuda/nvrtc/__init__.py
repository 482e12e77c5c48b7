"""The `cuda` kernels: the sources in `kernels/cuda/`, compiled by NVRTC for each shape of call."""

from portakern._backends.cuda.nvrtc import attention, launcher, matmul

__all__ = ["KERNELS", "launcher"]

KERNELS = (attention.KERNEL, *matmul.KERNELS)
