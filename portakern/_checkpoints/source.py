"""Finds a model's files, in a folder or on the Hugging Face hub, and reads the ones of text."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from portakern._checkpoints import optional_import
from portakern._checkpoints.hub import Repository

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_CONTROLS = re.compile(r"[\x05\x07\x08\x0b-\x0f\x1b\x7f-\x9f]")
_LARGEST_TEXT = 128 << 20
# Given every code page there is, a detector takes some cp1252 for a rare one.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp932", "cp949", "gb18030", "big5hkscs"),
)
# English with a symbol such as ¾ reads about as well in cp1250, which is far rarer.
_PRIORS = {"cp1252": 1.5}
# Parsed, each item takes tens of bytes, however few it has in the file.
MOST_ITEMS = 1_000_000
# Lists a model's files that were out of reach. It is saved and exported as they would have been.
NOT_FETCHED = "not_fetched.txt"


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(error: object) -> str:
    return printable(" ".join(str(error).split())) or type(error).__name__


class Source:
    """A folder, or one commit of a hub name."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise ValueError(f"source must be a folder or a hub name, got {source!r}.")
        self.name = os.fspath(source)
        self._folder = Path(os.path.expanduser(self.name))
        self.repository: Repository | None = None
        if self._folder.is_file():
            raise NotADirectoryError(
                f"{self.name} is a file. Give the folder that holds config.json, or a hub name."
            )
        if self._folder.is_dir():
            refuse_revision(self.name, revision)
        elif not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a hub name such as 'owner/model'."
            )
        elif revision is None or (isinstance(revision, str) and revision):
            self.repository = Repository(self.name, revision)
        else:
            raise ValueError(f"revision must be a branch, a tag or a commit, got {revision!r}.")

    def find(self, *names: str) -> Path | None:
        """One of these files, or None if the model has none of them."""
        if self.repository is not None:
            found = map(self.repository.find, names)
            return self.repository.first_cached(names) or next(filter(None, found), None)
        for path in (self._folder / name for name in names):
            if path.is_file():
                return path
            if path.is_symlink():  # as in a snapshot that was copied out of the hub's cache
                raise FileNotFoundError(f"{path} is a link to a file that is not there.")
        return None

    def find_optional(
        self, name: str, *, beside: Sequence[str], is_likely: bool = False
    ) -> Path | None:
        """A file that the ones `beside` can do without, as they must if the hub is out of reach.

        Seek it before them, so that a download which breaks off never looks complete. The hub is
        not asked about a model that is cached whole, unless the file `is_likely` to be there.
        Whatever needs the file must then consult `not_fetched`.
        """
        if self.repository is None:
            return self.find(name)
        return self.repository.find_optional(name, beside, is_likely=is_likely)

    def not_fetched(self, *names: str) -> list[str]:
        """Those of these optional files that were sought, and may exist, but were out of reach."""
        return [x for x in names if self.repository and x in self.repository.not_fetched]

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise FileNotFoundError(f"{self.name} has no {name}.")
        return path


def out_of_reach(names: Sequence[str]) -> str:
    return (
        f"{', '.join(names)} could not be fetched, since the hub was out of reach or refused. Load "
        "the model once while the hub answers. If it has no such file, load its cached folder, or "
        f"remove {NOT_FETCHED} from its export."
    )


def refuse_revision(path: object, revision: str | None) -> None:
    if revision is not None:
        raise ValueError(f"revision applies only to a hub name, and {path} is a path.")


def read_bytes(path: Path) -> bytes:
    """Of a file of text."""
    if path.stat().st_size > _LARGEST_TEXT:
        raise ValueError(f"{path} is larger than {_LARGEST_TEXT >> 20} MiB, the limit for text.")
    return path.read_bytes()


def decode_text(data: bytes, name: object) -> str:
    """Text that a person saved, in Unicode or in one of Windows' usual code pages."""
    guesses = optional_import("chardet").detect_all(
        data,
        ignore_threshold=True,
        max_bytes=len(data) + 1,
        include_encodings=_ENCODINGS,
        compat_names=False,
    )
    found = max(guesses, key=lambda x: x["confidence"] * _PRIORS.get(x["encoding"], 1))
    try:
        return data.decode(found["encoding"])
    except (TypeError, UnicodeError):  # It names no encoding for what is not text.
        raise ValueError(f"{name} is not text in a known encoding. Save it as UTF-8.") from None


def read_text(path: Path) -> str:
    """A checkpoint's: UTF-8, or whatever a byte order mark says, with any line endings."""
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}.") from None


def read_json(path: Path | None) -> dict[str, Any]:
    """A JSON object; an empty one for a file that is not there."""
    return {} if path is None else parse_json(read_text(path), path)


def parse_json(text: str, name: object, most_items: int = MOST_ITEMS) -> dict[str, Any]:
    check_items(text, name, most_items)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} must hold a JSON object, not a {type(value).__name__}.")
    return value


def check_items(text: str, name: object, most_items: int = MOST_ITEMS) -> None:
    """Counts without parsing: each item of a list or an object follows one of these marks."""
    if sum(map(text.count, ",[{")) > most_items:
        raise ValueError(f"{name} has more than {most_items:,} items, which is the limit.")
