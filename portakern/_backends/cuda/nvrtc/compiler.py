"""Compiles a program with NVRTC, which needs no GPU, and keeps the result on disk."""

import contextlib
import functools
import gzip
import hashlib
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

from portakern._backends.cuda import chips
from portakern._backends.cuda.nvrtc import files
from portakern._backends.cuda.nvrtc.program import Program

CACHE_VARIABLE = "PORTAKERN_CUDA_CACHE"
_OPTIONS = ("--std=c++20", "--device-as-default-execution-space", "--ptxas-options=--verbose")


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_nvrtc(), function)(*arguments)
    if status != 0:
        raise RuntimeError(f"{function} failed with {status.name}.")
    return results[0] if len(results) == 1 else results


def version() -> list[int]:
    """NVRTC's, or [0] if there is none."""
    try:
        return _call("nvrtcVersion")
    except (ImportError, RuntimeError):  # the second is from bindings that find no library
        return [0]


@functools.cache
def objection() -> str | None:
    if version()[0] < 12:
        return "it needs NVRTC 12 or later: pip install cuda-bindings nvidia-cuda-nvrtc"
    return None


def target_for(chip: chips.Chip, dtype: str) -> str:
    """Machine code for the chip, or else PTX, which the driver compiles for any later one."""
    if not chip.is_known:
        return f"compute_{chips.AMPERE if dtype == 'bfloat16' else chips.TURING}"
    newest = max(known for known in _call("nvrtcGetSupportedArchs") if known <= chip.capability)
    return f"sm_{newest}" if newest == chip.capability else f"compute_{newest}"


def build(program: Program, target: str) -> tuple[bytes, str]:
    """The cubin or PTX, and the compiler's report, which gives registers and spills."""
    headers = files.sources() | {"constants.h": program.header}
    texts, names = ([text.encode() for text in side] for side in (headers.values(), headers))
    source = f"#include <{program.name}.cu>".encode()
    handle = _call("nvrtcCreateProgram", source, b"portakern", len(names), texts, names)

    def read(what: str) -> bytes:
        data = bytes(_call(f"nvrtcGet{what}Size", handle))
        _call(f"nvrtcGet{what}", handle, data)
        return data

    try:
        options = [option.encode() for option in (f"--gpu-architecture={target}", *_OPTIONS)]
        (status,) = _nvrtc().nvrtcCompileProgram(handle, len(options), options)
        report = read("ProgramLog").decode().rstrip("\0")
        if status != 0:
            raise RuntimeError(f"NVRTC could not compile {program.name} for {target}:\n{report}")
        return read("CUBIN" if target.startswith("sm_") else "PTX"), report
    finally:
        _call("nvrtcDestroyProgram", handle)


@functools.cache
def binary(program: Program, target: str) -> bytes:
    if (folder := _cache_folder()) is None:
        return build(program, target)[0]
    inputs = (program, target, files.sources(), _OPTIONS, version())
    path = folder / f"{program.name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.gz"
    # gzip's checksum keeps a damaged file from reaching the driver.
    with contextlib.suppress(OSError, EOFError, zlib.error):
        if kept := gzip.decompress(path.read_bytes()):
            return kept
    built, _ = build(program, target)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (whole := Path(scratch, path.name)).write_bytes(gzip.compress(built))
            whole.replace(path)
    return built


def _cache_folder() -> Path | None:
    """None if the cache is turned off, or if the user has no home."""
    if chosen := os.environ.get(CACHE_VARIABLE):
        return None if chosen.lower() == "off" else Path(os.path.expanduser(chosen))
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "portakern", "cuda")
    except RuntimeError:
        return None
