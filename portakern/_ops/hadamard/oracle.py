"""`hadamard` in NumPy float64."""

from typing import Any

import numpy as np

from portakern._trials.quantized import rotated


def hadamard(x: np.ndarray, block_size: int) -> Any:
    return rotated(x, block_size), lambda cotangent: {"x": rotated(cotangent, block_size)}
