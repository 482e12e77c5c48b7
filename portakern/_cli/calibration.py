"""Turns the text file of `portakern quantize --calibration` into rows of tokens."""

import contextlib
import io
import re
from pathlib import Path

import numpy as np

from portakern._checkpoints.source import decode_text
from portakern._checkpoints.tokenizer import read_tokenizer
from portakern.models._open import open_model

_ROW_TOKENS = 512
_CHARACTERS_A_TOKEN = 16  # far more than any text has, so that a huge file is not read whole
_WIDEST_CHARACTER = 4  # bytes
_MID_CHARACTER = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.DOTALL)  # in UTF-8, or in UTF-16


def _start_of(path: Path, characters: int) -> str:
    with path.open("rb") as file:
        data = file.read((size := characters * _WIDEST_CHARACTER) + _WIDEST_CHARACTER)
    ends = (x for x in range(size, 0, -_WIDEST_CHARACTER) if not _MID_CHARACTER.match(data, x))
    text = decode_text(data[: next(ends, None)], path)
    return io.StringIO(text, newline=None).read(characters)


def read_tokens(path: Path, source: str, most: int) -> np.ndarray:
    """Up to `most` tokens from the start, in equal rows that each begin as a text does."""
    if most < 1:
        raise ValueError(f"--calibration-tokens must be at least 1, got {most}.")
    text = _start_of(path, min(most * _CHARACTERS_A_TOKEN, 1 << 28))
    if not text.strip():
        raise ValueError(f"{path} holds no text to calibrate on.")
    with contextlib.ExitStack() as files:
        context = getattr(open_model(source, files, None).settings, "context_length", _ROW_TOKENS)
    tokenizer = read_tokenizer(source, None)
    start = tokenizer.encode("")[:1]
    tokens = tokenizer.encode(text, add_special_tokens=False, parse_special=False)
    length = min(_ROW_TOKENS, context, most, len(start) + len(tokens))
    step = max(length - len(start), 1)
    count = max(min(most // length, len(tokens) // step), 1)
    return np.array([start + tokens[row * step :][:step] for row in range(count)])
