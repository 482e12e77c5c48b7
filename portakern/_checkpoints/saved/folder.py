"""Replaces a saved model's folder in one step."""

import contextlib
import ctypes
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from portakern._checkpoints.saved import manifest

_AT_FDCWD, _EXCHANGE = -100, 2


def check_destination(folder: str | os.PathLike[str]) -> Path:
    """The real path, if it is free, empty, or holds a saved model and nothing else."""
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
    ours: list[str] = []
    if (config := path / manifest.NAME).is_file():
        with contextlib.suppress(ValueError):
            ours = [manifest.NAME] if manifest.is_manifest(config) else []
    if ours:
        ours += manifest.read_manifest(config).files
    if others := sorted(x.name for x in path.iterdir() if x.name not in ours or not x.is_file()):
        raise FileExistsError(
            f"{path} holds {others[0]}, which portakern did not write, so it is left alone. Give "
            "a new or an empty folder."
        )
    return path


@contextlib.contextmanager
def replacing(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `folder` if the block ends well."""
    path = check_destination(folder)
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
            for written in (*draft.iterdir(), draft):
                _flush(written)
            # Something may have been put there since the first check.
            if check_destination(path).exists():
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
