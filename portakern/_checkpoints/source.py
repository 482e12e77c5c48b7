"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from portakern._checkpoints import optional_import

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_LARGEST_TEXT = 256 << 20


def one_line(error: object) -> str:
    return " ".join(str(error).split()) or type(error).__name__


class Source:
    """A folder, or a hub name. A file that is already in the hub's cache needs no network."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise ValueError(f"source must be a folder or a hub name, got {source!r}.")
        self.name = os.fspath(source)
        path = Path(os.path.expanduser(self.name))
        self._folder = path if path.is_dir() else None
        self._revision: str | None = None
        if path.is_file():
            raise NotADirectoryError(
                f"{self.name} is a file. Give the folder that holds config.json, or a hub name."
            )
        if self._folder is None and not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a hub name such as 'owner/model'."
            )

    def find(self, name: str, *, optional: bool = True) -> Path | None:
        """The file, or None if the model has none of that name."""
        if self._folder is not None:
            path = self._folder / name
            return path if path.is_file() else None
        hub = optional_import("huggingface_hub")
        found = hub.try_to_load_from_cache(self.name, name, revision=self._revision)
        if found is None:
            found = self._download(hub, name, optional)
        if not isinstance(found, str):
            return None
        # Every file must come from the commit that the first did.
        self._revision = Path(found).parents[len(Path(name).parts) - 1].name
        return Path(found)

    def require(self, name: str) -> Path:
        if (path := self.find(name, optional=False)) is None:
            raise FileNotFoundError(f"{self.name} has no {name}.")
        return path

    def _download(self, hub: Any, name: str, optional: bool) -> str | None:
        try:
            return str(hub.hf_hub_download(self.name, name, revision=self._revision))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The client raises its HTTP library's errors too.
            offline = isinstance(error, hub.errors.LocalEntryNotFoundError)
            if offline and optional and self._revision is not None:
                return None
            raise OSError(
                f"{self.name} is not a folder, and its {name} could not be downloaded from the "
                f"hub: {one_line(error)}"
            ) from error


def read_text(path: Path) -> str:
    """UTF-8, or whatever a byte order mark says, with any line endings."""
    if path.stat().st_size > _LARGEST_TEXT:
        raise ValueError(f"{path} is larger than {_LARGEST_TEXT >> 20} MiB, the limit for text.")
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}.") from None


def read_json(path: Path | None) -> dict[str, Any]:
    """A JSON object; an empty one for a file that is not there."""
    if path is None:
        return {}
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value
