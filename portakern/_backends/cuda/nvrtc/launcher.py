"""Calls a compiled program from JAX, through `kernels/cuda/launcher.cc`."""

import ctypes
import functools
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib
import numpy as np

from portakern._backends.cuda import chips, limits
from portakern._backends.cuda.nvrtc import compiler, files
from portakern._backends.cuda.nvrtc.program import Program
from portakern.extend import Call

NAME = "cuda"
LANES = 32
LONGEST_SIDE = 65_535  # of a grid, after its first
HANDLER = "portakern_launch"
_LIBRARY = "portakern_launcher.so"
# What each program's custom call is named. With the CPU kernels' names, one list of them serves
# `jax.export` for both platforms.
CALL_NAMES = {
    "product": "portakern_matmul",
    "decode": "portakern_attention",
    "merge": "portakern_attention",
    "rope_write": "portakern_rope_write",
    "shrink": "portakern_matmul",
}


class InPlace(NamedTuple):
    """A result that starts as this array, and takes its memory."""

    array: jax.Array


_Result = jax.ShapeDtypeStruct | InPlace


@functools.cache
def register() -> str | None:
    """Registers the handler with XLA, or says why it cannot. It does not open the driver."""
    if (path := files.installed(_LIBRARY)) is None:
        return "its launcher was not built; install a C++ compiler and reinstall portakern"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"its launcher does not load: {error}"
    library.portakern_jaxlib_version.restype = ctypes.c_char_p
    built_for = library.portakern_jaxlib_version().decode()
    if _release(built_for) > _release(jaxlib.__version__):
        # Registering it would stop the whole CUDA backend from starting.
        return f"its launcher was built for jaxlib {built_for} or later; reinstall portakern"
    for name in set(CALL_NAMES.values()):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[HANDLER]), platform="CUDA")
    return None


def sources() -> list[Path | str]:
    """An editable install keeps these outside the package."""
    return [*files.sources().values(), files.installed(_LIBRARY) or "", str(compiler.version())]


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def objection(call: Call, dtypes: Sequence[str] = limits.HALVES) -> str | None:
    """What rules out any of these kernels."""
    if call.chip is None:
        return "it needs to know the GPU; name one with pk.assume_chips"
    chip = chips.chip_of(call)
    if chip.capability < chips.TURING:
        return f"it needs a Turing or later GPU, not {chip}"
    if call.arrays[0].dtype == "bfloat16" and chip.is_known and chip.capability < chips.AMPERE:
        return f"it takes bfloat16 only from Ampere on; use float16 on {chip}"
    return limits.objection(call, dtypes) or compiler.objection() or register()


def target_of(call: Call) -> str:
    return compiler.target_for(chips.chip_of(call), call.arrays[0].dtype.name)


def launch(
    program: Program,
    target: str,
    arguments: Mapping[str, Any],
    *,
    grid: tuple[int, ...],
    threads: int,
) -> Sequence[jax.Array]:
    """Runs a kernel on the fields of its `Arguments`, by name. It gives the results in order.

    A field is an array, None for null, the type of a result, `InPlace`, a list for an array of
    fields, or a mapping for a struct.
    """
    pointers = list(_in_order(program.name, "Arguments", arguments))
    first = next(i for i, each in enumerate(pointers) if isinstance(each, _Result))
    inputs, results = pointers[:first], pointers[first:]
    in_place = {i: each.array for i, each in enumerate(results) if isinstance(each, InPlace)}
    types = [jax.ShapeDtypeStruct(*_type_of(each)) for each in results]
    return call(program, target, inputs, types, grid=grid, threads=threads, in_place=in_place)


def _type_of(result: _Result) -> tuple[tuple[int, ...], Any]:
    like = result.array if isinstance(result, InPlace) else result
    return like.shape, like.dtype


def _in_order(kernel: str, struct: str, values: Mapping[str, Any]) -> Iterator[Any]:
    fields = files.fields_of(kernel, struct)
    if fields.keys() != values.keys():
        raise TypeError(f"{struct} of {kernel} has {list(fields)}, and got {list(values)}.")
    for name, its_type in fields.items():
        for value in values[name] if isinstance(values[name], list) else [values[name]]:
            yield from _in_order(kernel, its_type, value) if isinstance(value, Mapping) else [value]


def call(
    program: Program,
    target: str,
    inputs: Sequence[Any],
    results: Sequence[jax.ShapeDtypeStruct],
    *,
    grid: tuple[int, ...],
    threads: int,
    in_place: Mapping[int, Any] | None = None,
) -> Sequence[jax.Array]:
    """Hands the kernel pointers to the inputs and then to the results. None is null.

    `in_place` gives, by a result's index, the array that it starts as and whose memory it takes.
    """
    in_place = in_place or {}
    operands = [array for array in inputs if array is not None]
    numbers = iter(range(len(operands)))
    fields = [-1 if array is None else next(numbers) for array in inputs]
    aliases = {len(operands) + i: result for i, result in enumerate(in_place)}
    operands += in_place.values()
    fields += range(len(operands), len(operands) + len(results))
    binary = compiler.binary(program, target)
    return jax.ffi.ffi_call(CALL_NAMES[program.name], list(results), input_output_aliases=aliases)(
        *operands,
        binary=binary,
        name=program.name,
        digest=np.frombuffer(hashlib.sha256(binary).digest(), np.int64)[0],
        fields=np.array(fields, np.int32),
        grid=np.array((*grid, 1, 1)[:3], np.uint32),
        threads=np.uint32(threads),
    )
