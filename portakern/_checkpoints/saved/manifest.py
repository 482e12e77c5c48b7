"""A saved model's config.json.

A reader refuses a key that it does not know, so an addition is never silently ignored.
"""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import read_json

NAME = "config.json"
_FORMAT, _VERSION = "portakern", 2
_DTYPES = ("float32", "bfloat16", "float16", "float64")
_KEYS = ("format", "format_version", "dtype", "files", "weights")


@dataclasses.dataclass(frozen=True)
class Manifest:
    """`weights` holds each weight's record by its name, and `files` the folder's other files.

    `texts` are the files that go with the settings. Version 1 has none, and names no family.
    """

    family: str | None
    settings: dict[str, Any]
    texts: dict[str, str]
    dtype: str | None
    weights: dict[str, Any]
    files: list[str]

    def as_json(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "format_version": _VERSION,
            "dtype": self.dtype,
            "files": self.files,
            "family": self.family,
            "settings": self.settings,
            "texts": self.texts,
            "weights": self.weights,
        }


def is_manifest(path: Path | None) -> bool:
    return read_json(path).get("format") == _FORMAT


def read_manifest(path: Path) -> Manifest:
    settings = Settings(path, read_json(path))
    if (version := settings.count("format_version")) > _VERSION:
        raise settings.error(
            f"format_version {version} is newer than this portakern reads, which is up to "
            f"{_VERSION}. Upgrade portakern."
        )
    own_keys = ("model",) if version == 1 else ("family", "settings", "texts")
    record(path, settings.values, (*_KEYS, *own_keys))

    def is_names(value: Any) -> bool:
        return isinstance(value, list) and all(isinstance(name, str) for name in value)

    def is_texts(value: Any) -> bool:
        return isinstance(value, dict) and is_names(list(value.values()))

    def section(key: str) -> Any:
        return settings.expect(key, None, lambda value: isinstance(value, dict), "an object")

    family = None
    if version > 1:
        family = settings.expect("family", None, lambda name: isinstance(name, str), "a name")
    return Manifest(
        family,
        section("model" if version == 1 else "settings"),
        settings.expect("texts", {}, is_texts, "an object of texts"),
        None if settings.get("dtype") is None else settings.one_of("dtype", None, _DTYPES),
        section("weights"),
        settings.expect("files", None, is_names, "a list of names"),
    )


def record(path: Any, value: Any, keys: Iterable[str], owner: str = "the file") -> Settings:
    """An object with just these keys."""
    if not isinstance(value, dict):
        raise ValueError(f"{path}: {owner} must be an object, not a {type(value).__name__}.")
    if unknown := value.keys() - set(keys):
        raise ValueError(
            f"{path}: {owner} has the key {min(unknown)!r}, which this portakern does not know."
        )
    if missing := set(keys) - value.keys():
        raise ValueError(f"{path}: {owner} lacks the key {min(missing)!r}.")
    return Settings(f"{path}, in {owner}", value)
