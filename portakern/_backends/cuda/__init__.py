"""The NVIDIA kernels. Every machine loads this, so Pallas, cuDNN and NVRTC are imported on use."""

from portakern._backends.cuda import (
    attention,
    chips,
    cublas,
    cudnn,
    gated_mlp,
    matmul,
    nvrtc,
    ragged_dot,
)
from portakern.extend import Backend


def load() -> Backend:
    nvrtc.launcher.register()  # now, for a program that another process lowered
    modules = (attention, cudnn, gated_mlp, matmul, ragged_dot)
    kernels = [*(module.KERNEL for module in modules), *cublas.KERNELS, *nvrtc.KERNELS]
    return Backend("cuda", kernels=kernels, compute_formats=chips.compute_formats)
