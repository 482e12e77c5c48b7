"""Finds the compiled kernels for this processor, and registers them with XLA."""

import ctypes
import dataclasses
import functools
import importlib.metadata
import os
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib

from portakern.extend import Call

ISA_VARIABLE = "PORTAKERN_CPU_ISA"
_HANDLERS = (
    "matmul",
    "gated_mlp",
    "argsort",
    "attention",
    "attention_backward",
    "conv",
    "conv_input_gradient",
    "conv_weight_gradient",
    "cross_entropy",
    "delta_rule",
    "delta_rule_backward",
    "depthwise_conv",
    "depthwise_input_gradient",
    "depthwise_weight_gradient",
    "group_norm",
    "group_norm_backward",
    "max_pool",
    "max_pool_backward",
    "linear_scan",
    "linear_scan_backward",
    "mlp",
    "mlp_down_gradient",
    "mlp_hidden_gradient",
    "norm",
    "norm_backward",
    "paged_attention",
    "qkv_projection",
    "ragged_dot",
    "ragged_weight_gradient",
    "selective_scan",
    "selective_scan_backward",
    "weight_gradient",
    "write_cache",
)
_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
# These allow float32 products; the others name an algorithm that rounds in a given way.
_PRECISIONS = (None, "default", "high", "highest", "bfloat16", "tensorfloat32", "float32")


@dataclasses.dataclass(frozen=True)
class Library:
    instruction_set: str | None
    usable: tuple[str, ...] = ()
    problem: str | None = None
    fast_formats: tuple[str, ...] = ()  # those that it multiplies faster than float32
    is_measured: bool = False  # whether its kernels were timed against XLA's on such a processor


@functools.cache
def load() -> Library:
    try:
        baseline = _open("baseline")
    except OSError as error:
        return _unavailable(str(error))
    built_for = _text(baseline.portakern_jaxlib_version)
    if _release(built_for) > _release(jaxlib.__version__):
        # Registering these handlers would stop the whole CPU backend from starting.
        return _unavailable(f"they were built for jaxlib {built_for} or later; reinstall portakern")

    usable = tuple(n for n in _text(baseline.portakern_instruction_sets).split() if _find(n))
    name = os.environ.get(ISA_VARIABLE, "").strip().lower() or usable[0]
    if name not in usable:
        raise ValueError(f"{ISA_VARIABLE} is {name!r}, but this machine runs {', '.join(usable)}.")
    try:
        library = _open(name)
        capsules = {h: jax.ffi.pycapsule(getattr(library, f"portakern_{h}")) for h in _HANDLERS}
        fast_formats = tuple(_text(library.portakern_fast_formats).split())
        is_measured = bool(library.portakern_is_measured())
    except (OSError, AttributeError) as error:
        return _unavailable(f"{error}; reinstall portakern")
    for handler, capsule in capsules.items():
        jax.ffi.register_ffi_target(f"portakern_{handler}", capsule, platform="cpu")
    return Library(name, usable, fast_formats=fast_formats, is_measured=is_measured)


def call(
    handler: str,
    results: Any,
    *operands: Any,
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> Any:
    """`aliases` gives, by an operand's index, the result that may take its place in memory."""
    function = jax.ffi.ffi_call(f"portakern_{handler}", results, input_output_aliases=aliases)
    return function(*operands, **attributes)


def objection(request: Call, floats: Iterable[Any]) -> str | None:
    """What rules out any native kernel for a call whose float operands are `floats`."""
    if problem := load().problem:
        return problem
    if request.precision not in (*_PRECISIONS, "F32_F32_F32"):
        return f"it multiplies in float32, not as {request.precision}"
    for array in floats:
        if array.dtype not in _FLOATS:
            return f"it takes float32, bfloat16 and float16, not {array.dtype}"
    return None


def sources() -> list[Path]:
    """The library in use, which an editable install keeps outside the package."""
    name = load().instruction_set
    return [path] if name and (path := _find(name)) else []


def _find(instruction_set: str) -> Path | None:
    name = f"portakern_{instruction_set}.so"
    if (beside := Path(__file__).with_name(name)).is_file():
        return beside
    # An editable install, or a checkout that shadows an installed copy, has only the sources here.
    for installed in importlib.metadata.distributions(name="portakern"):
        if (path := Path(str(installed.locate_file(f"portakern/_backends/cpu/{name}")))).is_file():
            return path
    return None


def _open(instruction_set: str) -> ctypes.CDLL:
    if (path := _find(instruction_set)) is None:
        raise OSError("they were not built; install a C++ compiler and reinstall portakern")
    return ctypes.CDLL(str(path))


def _text(function: Callable[[], bytes]) -> str:
    function.restype = ctypes.c_char_p  # type: ignore[attr-defined]
    return function().decode()


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def _unavailable(reason: str) -> Library:
    problem = f"the native CPU kernels are not available: {reason}"
    warnings.warn(f"portakern is using its slower portable forms, as {problem}.", stacklevel=2)
    return Library(None, problem=problem)
