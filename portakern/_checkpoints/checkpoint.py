"""What the loader needs from a checkpoint of any kind."""

from pathlib import Path
from typing import Protocol

import numpy as np

from portakern._quant import QuantizedArray


class Entry(Protocol):
    """One weight, not yet read."""

    @property
    def name(self) -> str:
        """What its file calls it, for errors."""

    @property
    def path(self) -> Path: ...

    @property
    def shape(self) -> tuple[int, ...]:
        """As in Transformers: [N, K], [experts, N, K], or [vocabulary, features]."""

    @property
    def format(self) -> str | None:
        """The number format that `read` gives, or None for floats."""

    def check_type(self) -> None:
        """Raises a ValueError if what the header says is enough to tell that `read` cannot work."""

    def read(self) -> np.ndarray | QuantizedArray:
        """Floats of `shape`, or a weight with NumPy leaves and the last two dimensions swapped."""
