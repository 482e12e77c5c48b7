"""The NVIDIA kernels. Every machine loads this, so Pallas and cuDNN are imported only on use."""

from portakern._backends.cuda import attention, cublas, cudnn, gated_mlp, matmul, ragged_dot
from portakern.extend import Backend


def load() -> Backend:
    modules = (attention, cudnn, gated_mlp, matmul, ragged_dot)
    return Backend("cuda", kernels=[*(module.KERNEL for module in modules), *cublas.KERNELS])
