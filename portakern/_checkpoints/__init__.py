"""Readers for the files that a model comes in. None of them runs code from a file."""

import importlib
from typing import Any


def optional_import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"Loading models needs the package {error.name}. Install portakern with its `models` "
            "extra: pip install '.[models]' in its folder."
        ) from None
