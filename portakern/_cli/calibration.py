"""Turns the text file of `portakern quantize --calibration` into rows of tokens."""

import contextlib
from pathlib import Path

import numpy as np

from portakern._checkpoints.tokenizer import read_tokenizer
from portakern.models._open import open_model

_ROW_TOKENS = 512
_CHARACTERS_A_TOKEN = 16  # far more than any text has, so that a huge file is not read whole


def read_tokens(path: Path, source: str, most: int) -> np.ndarray:
    """Up to `most` tokens from the start, in equal rows that each begin as a text does."""
    if most < 1:
        raise ValueError(f"--calibration-tokens must be at least 1, got {most}.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(min(most * _CHARACTERS_A_TOKEN, 1 << 30))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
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
