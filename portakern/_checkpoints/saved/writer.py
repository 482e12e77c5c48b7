"""Writes a saved model's files."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from portakern._checkpoints import optional_import
from portakern._checkpoints.config import Config
from portakern._checkpoints.saved import manifest, weights
from portakern._checkpoints.source import one_line

# This much is on the host at once, or one weight if that is more.
_SHARD_BYTES = 1 << 30


def write_model(
    folder: Path,
    config: Config,
    dtype: str | None,
    values: Iterable[tuple[str, Any, str | None]],
    texts: dict[str, str],
) -> None:
    """`values` are the arguments of `weights.describe`, and `texts` other files by their names."""
    records: dict[str, Any] = {}
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}

    def write_pending() -> None:
        _write_tensors(pending, folder / str(len(shards)))
        shards.append(list(pending))
        pending.clear()

    for name, value, input_format in values:
        records[name], tensors = weights.describe(name, value, input_format)
        if pending and sum(x.nbytes for x in (pending | tensors).values()) > _SHARD_BYTES:
            write_pending()
        pending |= tensors
    write_pending()

    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    if len(shards) == 1:
        names = ["model.safetensors"]
    else:
        index = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        texts = texts | {"model.safetensors.index.json": _as_text({"weight_map": index})}
    contents = manifest.Manifest(config, dtype, records, sorted([*names, *texts]))
    for name, text in (texts | {manifest.NAME: _as_text(contents.as_json())}).items():
        (folder / name).write_bytes(text.encode())
    for number, name in enumerate(names):
        # safetensors makes files that only their owner can read.
        shutil.copymode(folder / manifest.NAME, (folder / str(number)).rename(folder / name))


def _write_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    try:
        optional_import("safetensors.numpy").save_file(tensors, path)
    except optional_import("safetensors").SafetensorError as error:
        raise OSError(one_line(error)) from None


def _as_text(value: Any) -> str:
    return json.dumps(value, indent=1) + "\n"
