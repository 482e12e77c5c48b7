"""`hadamard`."""

from typing import Any

import numpy as np

from portakern.testing._oracles.sums import Sum, contract


def hadamard(x: np.ndarray, block_size: int) -> Any:
    return rotated(x, block_size), lambda cotangent: {"x": rotated(cotangent, block_size)}


def rotated(x: np.ndarray, block_size: int) -> Sum:
    matrix = np.ones((1, 1))
    while len(matrix) < block_size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    return contract("mk,kn->mn", x.reshape(-1, block_size), matrix).reshape(*x.shape)
