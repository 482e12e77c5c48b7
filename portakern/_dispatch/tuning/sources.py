"""A digest of what a kernel is made of, so that nothing learnt of it outlives an edit.

It is made from contents, and not from paths or times, so machines can share a tuning file.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from portakern._plugins import Kernel

# What counts as a source in a package's folder, where logs and data may lie as well.
_SUFFIXES = frozenset(
    """.py .pyd .so .dylib .dll .c .cc .cpp .h .hpp .inc .cu .cuh .hip .cl .metal .mlir .ptx .cubin
    .fatbin .hsaco .spv .metallib""".split()  # noqa: SIM905
)
# The key holds their versions.
_VERSIONED = frozenset({"jax", "jaxlib", "numpy", "portakern", *sys.stdlib_module_names})
# Of a file that is over twice as long, only the size and the two ends are read. A library's build
# id and its table of sections lie there.
_END_BYTES = 16 * 2**20

# By the kernel's id. Each entry holds its kernel, so that the id is not used again.
_digests: dict[int, tuple[Kernel, str]] = {}


def digest(kernel: Kernel) -> str:
    if id(kernel) not in _digests:
        parts = [jax.__version__, *_parts(kernel)]
        text = repr([_contents(each) if isinstance(each, Path) else each for each in parts])
        _digests[id(kernel)] = kernel, hashlib.sha256(text.encode()).hexdigest()[:16]
    return _digests[id(kernel)][1]


def package_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__module__", None) or "__main__").partition(".")[0]


def _parts(kernel: Kernel) -> Iterator[Any]:
    functions = [each for each in (kernel.forward, kernel.backward, kernel.configure) if each]
    homes = set(map(package_of, functions))
    packages = homes - (_VERSIONED - {"portakern"})
    for value in _reached(functions, homes):
        if isinstance(value, types.CodeType):
            yield value.co_code, value.co_names
        elif isinstance(value, int | float | str):
            yield value
        elif isinstance(value, ctypes.CDLL):
            yield Path(str(value._name))
        elif isinstance(value, types.ModuleType):
            packages |= {value.__name__.partition(".")[0]} - _VERSIONED
        elif callable(value):
            packages |= {package_of(value)} - _VERSIONED
    for name in sorted(packages):
        module = sys.modules.get(name)
        places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
        yield from map(Path, filter(None, places))
    for source in kernel.sources() if kernel.sources else ():
        yield Path(source) if os.path.exists(source) else source


def _reached(functions: list[Any], homes: set[str]) -> Iterator[Any]:
    """What the functions hold or name, and so on through those of their own packages."""
    waiting, seen = list(functions), {}
    while waiting:
        yield (value := waiting.pop())
        if isinstance(value, int | float | str) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, tuple):
            waiting += value
        elif isinstance(value, types.CodeType):
            waiting += value.co_consts
        elif isinstance(value, functools.partial):
            waiting += (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, types.FunctionType) and package_of(value) in homes:
            waiting += _held_by(value)
        elif isinstance(value, types.MethodType):
            waiting.append(value.__func__)
        elif callable(value) and hasattr(value, "__wrapped__"):  # as `jax.jit` gives
            waiting.append(value.__wrapped__)


def _held_by(function: types.FunctionType) -> Iterator[Any]:
    yield function.__code__
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            yield cell.cell_contents
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    # A file covers its own constants, and its variables may change as the program runs.
    in_file = "__file__" in function.__globals__
    for value in map(function.__globals__.get, _names(function.__code__)):
        if not (in_file and isinstance(value, int | float | str | tuple)):
            yield value


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


@functools.cache
def _contents(path: Path) -> str:
    """The digest of a file, or of the sources in a folder."""
    found = hashlib.sha256()
    if path.is_dir():
        for each in sorted(path.rglob("*")):
            if _SUFFIXES.intersection(each.suffixes) and each.is_file():
                found.update(f"{each.relative_to(path).as_posix()} {_contents(each)}".encode())
        return found.hexdigest()
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            found.update(file.read(min(size, _END_BYTES)))
            file.seek(max(file.tell(), size - _END_BYTES))
            found.update(file.read())
    except OSError:
        return "unreadable"
    return f"{size} {found.hexdigest()}"
