"""The TPU kernels.

Each file here says what its op's kernel takes and how it is cut into blocks. The kernels themselves
are in `pallas/`, which is imported only when one is traced, since every machine loads this backend.
"""

from portakern._backends.tpu import attention, chips, cross_entropy, matmul, paged, ragged_dot
from portakern.extend import Backend


def load() -> Backend:
    kernels = [op.KERNEL for op in (attention, cross_entropy, matmul, paged, ragged_dot)]
    return Backend("tpu", kernels=kernels, compute_formats=chips.compute_formats)
