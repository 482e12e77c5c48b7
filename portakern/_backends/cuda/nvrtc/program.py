"""A kernel together with the constants that it is compiled for."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Program:
    """`name` is that of a kernel and of its file, and `header` is the text of <constants.h>."""

    name: str
    header: str


def program(name: str, **constants: Any) -> Program:
    """The constant `row_tiles` becomes `kRowTiles`. A list is an array, and a string is code."""
    lines = ["#pragma once", "#include <types.cuh>"]
    for key, value in constants.items():
        if isinstance(value, list):
            items = [*map(_literal, value)]
            lines.append(f"constexpr decltype({items[0]}) {_name(key)}[] = {{{', '.join(items)}}};")
        else:
            lines.append(f"constexpr auto {_name(key)} = {_literal(value)};")
    return Program(name, "\n".join(lines) + "\n")


def enumerator(enum: str, name: str) -> str:
    return f"{enum}::{_name(name)}"


def stored(dtype: Any) -> str:
    name = np.dtype(dtype).name
    return enumerator("Stored", "e4m3" if name == "float8_e4m3fn" else name)


def record(struct: str, fields: Mapping[str, Any]) -> str:
    return f"{struct}{{{', '.join(f'.{key} = {_literal(v)}' for key, v in fields.items())}}}"


def _name(words: str) -> str:
    return "k" + "".join(word.capitalize() for word in words.split("_"))


def _literal(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        largest = float(np.finfo(np.float32).max)
        return f"{float(np.float32(min(max(value, -largest), largest)))!r}F"
    return str(value)
