"""The NVIDIA kernels. Every machine loads this, so Pallas, cuDNN and NVRTC are imported on use."""

from portakern._backends.cuda import (
    attention,
    chips,
    cublas,
    cudnn,
    gated_mlp,
    matmul,
    nvrtc,
    paged,
    ragged_dot,
)
from portakern.extend import Backend

# A call gets the first that takes it, unless a race finds another clearly faster.
_ORDER = {
    "dot_product_attention": ("cuda", "cudnn", "mosaic_gpu"),
    "paged_attention": ("cuda", "mosaic_gpu"),
    "matmul": ("cuda", "cublas", "mosaic_gpu"),
    "gated_mlp": ("cuda", "cublas", "mosaic_gpu"),
    "ragged_dot": ("cuda", "cublas", "mosaic_gpu"),
    "qkv_projection": ("cuda",),
    "residual_matmul": ("cuda",),
    "residual_gated_mlp": ("cuda",),
    "rope_write": ("cuda",),
}


def load() -> Backend:
    nvrtc.launcher.register()  # now, for a program that another process lowered
    modules = (attention, cudnn, gated_mlp, matmul, paged, ragged_dot)
    kernels = [*(module.KERNEL for module in modules), *cublas.KERNELS, *nvrtc.KERNELS]
    # Among kernels of one priority, the later comes first.
    kernels.sort(key=lambda kernel: -_ORDER[str(kernel.op)].index(kernel.name))
    return Backend("cuda", kernels=kernels, compute_formats=chips.compute_formats)
