"""A GGUF file's keys, read with their types checked."""

import dataclasses
from typing import Any

import numpy as np

from portakern._checkpoints.gguf.container import Container
from portakern._checkpoints.settings import Settings


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Array:
    """Keeps a vocabulary out of an error message."""

    items: Any

    def __repr__(self) -> str:
        kind = "strings" if isinstance(self.items, list) else "numbers"
        return f"an array of {len(self.items)} {kind}"


class Metadata(Settings):
    """The keys under one prefix. The message given to `error` starts with one."""

    def __init__(self, container: Container, prefix: str) -> None:
        self._prefix = f"{prefix}."
        values = {
            key.removeprefix(self._prefix): _Array(v) if isinstance(v, list | np.ndarray) else v
            for key, v in container.metadata.items()
            if key.startswith(self._prefix)
        }
        super().__init__(container.path, values)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def error(self, message: str) -> ValueError:
        return super().error(self._prefix + message)

    def text(self, key: str, default: str) -> str:
        return str(self.expect(key, default, lambda value: isinstance(value, str), "a string"))

    def strings(self, key: str) -> list[str]:
        def is_valid(value: Any) -> bool:
            return isinstance(value, _Array) and isinstance(value.items, list)

        return list(self.expect(key, None, is_valid, "an array of strings").items)

    def numbers(self, key: str, count: int, default: int = 0) -> np.ndarray:
        def is_valid(value: Any) -> bool:
            return isinstance(value, _Array) and getattr(value.items, "shape", None) == (count,)

        usual = _Array(np.full(count, default))
        return np.asarray(self.expect(key, usual, is_valid, f"an array of {count} numbers").items)
