"""The native CPU kernels, which `kernels/` builds."""

from portakern._backends.cpu import attention, library, matmul
from portakern._plugins import Backend


def load() -> Backend:
    library.load()
    return Backend(
        "cpu",
        kernels=(attention.KERNEL, matmul.MATMUL_KERNEL, matmul.GATED_MLP_KERNEL),
        properties=lambda device: {"kernel_isa": library.load().instruction_set},
    )
