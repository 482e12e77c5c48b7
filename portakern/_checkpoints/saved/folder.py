"""Replaces the folder of a saved or an exported model in one step."""

import contextlib
import ctypes
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from portakern._checkpoints import optional_import
from portakern._checkpoints.hub import INDEX
from portakern._checkpoints.saved import manifest

Kind = Literal["saved", "exported"]
_AT_FDCWD, _EXCHANGE = -100, 2
_EXPORTED_WITH = "portakern_files"


def export_metadata(files: Iterable[str]) -> dict[str, str]:
    """Marks an export's safetensors as ours, and lists the other files.

    The mark goes when another program writes weights over them, so those are never replaced.
    """
    return {"format": "pt", _EXPORTED_WITH: "\n".join(sorted(files))}


def check_destination(folder: str | os.PathLike[str], kind: Kind = "saved") -> Path:
    """The real path, if it is free, empty, or holds a model of this kind and nothing else."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ValueError(f"folder must be a path, got {folder!r}.")
    path = Path(os.path.realpath(os.path.expanduser(folder)))
    if not os.path.lexists(path):
        return path
    if not path.is_dir():
        raise FileExistsError(f"{path} is a file. Give a new folder.")
    if os.path.ismount(path) or path.samefile(os.curdir):
        raise OSError(
            f"{path} is the working directory or a mount point, so it cannot be replaced in one "
            "step. Give a folder inside it."
        )
    held, ours = "saved", _saved_files(path)
    if not ours:
        held, ours = "exported", _exported_files(path)
    folders = {parent.as_posix() for name in ours for parent in Path(name).parents}
    for found in path.rglob("*"):
        if (name := found.relative_to(path).as_posix()) not in (
            folders if found.is_dir() else ours
        ):
            raise FileExistsError(
                f"{path} holds {name}, which portakern did not write, so it is left alone. Give "
                "a new or an empty folder."
            )
    if ours and held != kind:
        raise FileExistsError(
            f"{path} holds a model that was {held}, which one that is {kind} does not replace. "
            "Give a new or an empty folder."
        )
    return path


def _saved_files(path: Path) -> set[str]:
    is_saved = False
    if (config := path / manifest.NAME).is_file():
        with contextlib.suppress(ValueError):
            is_saved = manifest.is_manifest(config)
    return {manifest.NAME, *manifest.read_manifest(config).files} if is_saved else set()


def _exported_files(path: Path) -> set[str]:
    safetensors, ours = optional_import("safetensors"), set[str]()
    for file in filter(Path.is_file, path.glob("*.safetensors")):
        with (
            contextlib.suppress(safetensors.SafetensorError),
            safetensors.safe_open(file, "numpy", backend="pread") as opened,
        ):
            if listed := (opened.metadata() or {}).get(_EXPORTED_WITH):
                ours |= {file.name, INDEX, *listed.split("\n")}
    return ours


@contextlib.contextmanager
def replacing(folder: str | os.PathLike[str], kind: Kind) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `folder` if the block ends well."""
    path = check_destination(folder, kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:40]}.portakern-"
    _remove_abandoned(path.parent, prefix)
    draft = path.with_name(prefix + secrets.token_hex(8))
    draft.mkdir()
    try:
        with _opened(draft) as descriptor:
            _lock(descriptor)
            if path.exists():
                shutil.copymode(path, draft)
            yield draft
            for written in (*draft.rglob("*"), draft):
                _flush(written)
            # Something may have been put there since the first check.
            if check_destination(path, kind).exists():
                _swap(draft, path)
            else:
                draft.rename(path)
            _flush(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """A draft that no process has locked was left by one that was killed."""
    for draft in parent.iterdir():
        if re.fullmatch(re.escape(prefix) + "[0-9a-f]{16}", draft.name) and draft.is_dir():
            with contextlib.suppress(OSError), _opened(draft) as descriptor:
                if _lock(descriptor):
                    shutil.rmtree(draft)


def _swap(draft: Path, path: Path) -> None:
    if _exchange(draft, path):
        return
    # Between these renames the old model is whole, under a name that is never cleaned up.
    old = path.rename(draft.with_name(f"{draft.name}.old"))
    try:
        draft.rename(path)
    except BaseException:
        old.rename(path)
        raise
    shutil.rmtree(old, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two names atomically, where the system and the file system can."""
    library = ctypes.CDLL(None)
    if hasattr(library, "renameat2"):
        return not library.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _EXCHANGE)
    if hasattr(library, "renamex_np"):  # macOS
        return not library.renamex_np(bytes(first), bytes(second), _EXCHANGE)
    return False


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> bool:
    import fcntl  # Here, so that models still load on a system without it.

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _flush(path: Path) -> None:
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some file systems cannot flush a folder.
                raise
