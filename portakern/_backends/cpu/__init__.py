"""The native CPU kernels, which `kernels/` builds."""

from portakern._backends.cpu import attention, cross_entropy, gated_mlp, library, matmul, ragged_dot
from portakern._plugins import Backend


def load() -> Backend:
    library.load()
    return Backend(
        "cpu",
        kernels=[op.KERNEL for op in (attention, cross_entropy, gated_mlp, matmul, ragged_dot)],
        properties=lambda device: {"kernel_isa": library.load().instruction_set},
    )
