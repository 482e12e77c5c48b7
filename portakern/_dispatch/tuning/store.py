"""Reads and writes the tuning file, whose format docs/tuning.md defines."""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jaxlib

from portakern._dispatch.settings import Settings, as_text
from portakern.device import DeviceInfo

VARIABLE = "PORTAKERN_TUNING_FILE"
_FORMAT, _VERSION = "portakern-tuning", 1
_JSON_NAMES: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}


class DamagedError(ValueError):
    """The file is not a tuning file of any version."""


@dataclasses.dataclass(frozen=True)
class Key:
    """What a record's measurements hold for."""

    platform: str
    device_kind: str
    portakern: str
    jaxlib: str


@dataclasses.dataclass(frozen=True)
class Result:
    """How one kernel did with one mapping of settings. It has a time or a problem.

    `sources` is the kernel's digest at the time. Without one, the record's versions alone decide.
    """

    kernel: str
    settings: Settings
    seconds: float | None = None
    problem: str | None = None
    sources: str | None = None

    @property
    def candidate(self) -> tuple[str, str]:
        return self.kernel, as_text(self.settings)

    @property
    def label(self) -> str:
        return " ".join([self.kernel, *(f"{k}={v}" for k, v in self.settings.items())])


# The results for each kind of call, which is named by its JSON text.
Measurements = dict[str, Sequence[Result]]


def key_for(platform: str, chip: str) -> Key:
    if platform == "cpu":
        # XLA calls every CPU "cpu", and a cluster's unlike machines may share a home folder.
        cpu = DeviceInfo("cpu")
        chip = f"{cpu.kind} ({cpu.kernel_isa})" if cpu.kernel_isa else cpu.kind
    try:
        version = importlib.metadata.version("portakern")
    except importlib.metadata.PackageNotFoundError:
        version = "unknown"
    return Key(platform, chip, version, jaxlib.__version__)


def location() -> Path | None:
    """None if tuning is turned off, or if the user has no home."""
    if chosen := os.environ.get(VARIABLE):
        return None if chosen.lower() == "off" else Path(os.path.expanduser(chosen)).absolute()
    try:
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    except RuntimeError:
        return None
    return Path(cache, "portakern", "tuning.json")


def read(path: Path) -> dict[Key, Measurements]:
    """Every record; none if there is no file. Raises `ValueError` or `OSError` with the cause."""
    return _parsed(_document(path))


def check_writable(path: Path) -> None:
    """Raises now what `update` would raise after the measuring."""
    with contextlib.suppress(DamagedError):
        read(path)
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} cannot be written to; name another file in {VARIABLE}.")


def update(path: Path, key: Key, measurements: Measurements) -> Path | None:
    """Adds to the key's record and keeps all else. Returns where a damaged file was copied to."""
    check_writable(path)
    path, backup = path.resolve(), None  # A link stays a link.
    with _locked(path.parent):
        try:
            _parsed(document := _document(path))
        except DamagedError:
            names = (Path(f"{path}.damaged{number or ''}") for number in itertools.count())
            backup = shutil.copyfile(path, next(name for name in names if not name.exists()))
            document = _empty()
        records = document["records"]
        record = next((record for record in records if _key(record) == key), None)
        if record is None:
            records.append(record := {**dataclasses.asdict(key), "calls": []})
        record["calls"] = [c for c in record["calls"] if as_text(c["kind"]) not in measurements]
        record["calls"] += [
            {"kind": json.loads(kind), "results": list(map(_written, results))}
            for kind, results in measurements.items()
        ]
        _replace(path, json.dumps(document, indent=1) + "\n")
    return backup


def _written(result: Result) -> dict[str, Any]:
    fields = vars(result) | {"settings": dict(result.settings)}
    return {name: value for name, value in fields.items() if value is not None}


def _empty() -> dict[str, Any]:
    return {"format": _FORMAT, "version": _VERSION, "records": []}


def _document(path: Path) -> dict[str, Any]:
    if not os.path.exists(path):
        return _empty()
    if not path.is_file():
        raise ValueError(f"{path} is not a plain file.")
    try:
        # From bytes, so that JSON finds the encoding that an editor may have changed.
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"It is not valid JSON: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise DamagedError(f'It lacks "format": "{_FORMAT}".')
    if (version := _field(document, "version", int, float)) > _VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this portakern reads up to {_VERSION}. "
            f"Upgrade it, or name another file in {VARIABLE}."
        )
    if version != _VERSION:
        raise DamagedError(f"There is no format version {version}.")
    return document


def _parsed(document: dict[str, Any]) -> dict[Key, Measurements]:
    records: dict[Key, Measurements] = {}
    for record in _field(document, "records", list):
        if (key := _key(record)) in records:
            raise DamagedError(f"It has two records for {key.device_kind} and the same versions.")
        records[key] = {
            as_text(_mapping(call, "kind")): [_result(r) for r in _field(call, "results", list)]
            for call in _field(record, "calls", list)
        }
    return records


def _key(record: Any) -> Key:
    return Key(*(_field(record, field.name, str) for field in dataclasses.fields(Key)))


def _result(entry: Any) -> Result:
    kernel, settings = _field(entry, "kernel", str), _mapping(entry, "settings")
    sources = None if entry.get("sources") is None else _field(entry, "sources", str)
    if entry.get("problem") is not None:
        return Result(kernel, settings, problem=_field(entry, "problem", str), sources=sources)
    if not 0 <= (seconds := _field(entry, "seconds", int, float)) < float("inf"):
        raise DamagedError(f'"seconds" must be a time, got {seconds}.')
    return Result(kernel, settings, seconds, sources=sources)


def _mapping(holder: Any, name: str) -> Settings:
    value = _field(holder, name, dict)
    try:
        as_text(value)
    except ValueError:
        raise DamagedError(f'"{name}" holds a number that is not finite.') from None
    return value


def _field(holder: Any, name: str, *types: type) -> Any:
    if not isinstance(holder, dict) or name not in holder:
        raise DamagedError(f'"{name}" is missing from {holder!r:.60}.')
    if type(value := holder[name]) not in types:
        wanted = _JSON_NAMES.get(types[0], "a number")
        raise DamagedError(f'"{name}" must be {wanted}, got {value!r:.60}.')
    return value


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps two runs, on different devices, from dropping each other's records."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, whenever this is cut short."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
