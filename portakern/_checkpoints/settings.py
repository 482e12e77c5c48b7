"""Checks the values in a config, one key at a time."""

import dataclasses
import sys
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Settings:
    """A file's values, with errors that name the file and the key."""

    path: Path | str | None
    values: dict[str, Any]

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.path}: {message}")

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        if isinstance(value, list):
            return [_whole(item) for item in value]
        return default if value is None else _whole(value)

    def expect(self, key: str, default: Any, is_valid: Any, meaning: str) -> Any:
        value = self.get(key, default)
        if not is_valid(value):
            got = "it is missing" if value is None else f"got {value!r:.200}"
            raise self.error(f"{key} must be {meaning}; {got}.")
        return value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        def is_valid(value: Any) -> bool:
            return type(value) is int and least <= value < 2**31

        return int(self.expect(key, default, is_valid, f"a whole number of at least {least}"))

    def number(self, key: str, default: float, above: float) -> float:
        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and above < value <= sys.float_info.max

        return float(self.expect(key, default, is_valid, f"a number above {above:g}"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.expect(key, default, lambda value: value in (0, 1), "true or false"))

    def one_of(self, key: str, default: str | None, choices: Any) -> str:
        def is_valid(value: Any) -> bool:
            return isinstance(value, str) and value in choices

        return str(self.expect(key, default, is_valid, f"one of {', '.join(choices)}"))

    def integers(self, key: str) -> tuple[int, ...]:
        def listed(value: Any) -> list[Any]:
            return value if isinstance(value, list) else [value]

        def is_valid(value: Any) -> bool:
            return all(type(item) is int and abs(item) < 2**31 for item in listed(value))

        return tuple(listed(self.expect(key, [], is_valid, "a whole number or a list of them")))

    def section(self, key: str) -> "Settings":
        """The object under `key`, which may be absent."""
        values = self.expect(key, {}, lambda value: isinstance(value, dict), "an object or null")
        return Settings(f"{self.path}: {key}", values)

    def refuse(self, *keys: str) -> None:
        for key in keys:
            if self.get(key):
                raise self.error(f"{key} is not supported.")


def _whole(value: Any) -> Any:
    """JSON has one type of number, so some programs write 12 as 12.0."""
    return (
        int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
    )
