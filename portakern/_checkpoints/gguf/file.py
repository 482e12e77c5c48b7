"""A GGUF file as a model's loader sees it."""

import numpy as np

from portakern._checkpoints.gguf.blocks import Tensor
from portakern._checkpoints.gguf.container import Container
from portakern._checkpoints.gguf.metadata import Metadata
from portakern._checkpoints.gguf.token_types import read_vocabulary


class GgufFile:
    """`settings` has the keys under the architecture's name. A tensor that is only a setting is
    popped from `tensors` by whoever reads it."""

    def __init__(self, container: Container, architecture: str) -> None:
        self._container = container
        self.path = container.path
        self.settings = Metadata(container, architecture)
        self.tensors = {name: Tensor(stored) for name, stored in container.tensors.items()}

    def require(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise ValueError(f"{self.path} lacks tensor {name}.")
        return self.tensors[name]

    def take_numbers(self, name: str) -> list[float]:
        """A short vector that is only a setting."""
        tensor = self.require(name)
        if len(tensor.shape) != 1 or tensor.shape[0] > 1 << 16:
            raise ValueError(f"{self.path}: tensor {name} must be a short vector.")
        tensor.check_type()
        return [float(number) for number in np.asarray(self.tensors.pop(name).read())]

    def stop_tokens(self) -> tuple[int, ...]:
        return read_vocabulary(Metadata(self._container, "tokenizer.ggml")).stops
