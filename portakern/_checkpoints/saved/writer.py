"""Writes a model's files."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from portakern._checkpoints import optional_import
from portakern._checkpoints.hub import INDEX
from portakern._checkpoints.saved import manifest, weights
from portakern._checkpoints.source import one_line

# This much is on the host at once, or one weight if that is more.
_SHARD_BYTES = 1 << 30


def write_model(
    folder: Path,
    header: manifest.Manifest,
    values: Iterable[tuple[str, Any, str | None]],
    texts: Mapping[str, str | bytes],
) -> None:
    """`values` are the arguments of `weights.describe`, and `texts` other files by their names."""
    records: dict[str, Any] = {}

    def described() -> Iterator[dict[str, np.ndarray]]:
        for name, value, input_format in values:
            records[name], tensors = weights.describe(name, value, input_format)
            yield tensors

    files = sorted([*write_shards(folder, described()), *texts])
    contents = dataclasses.replace(header, weights=records, files=files)
    write_texts(folder, {**texts, manifest.NAME: as_text(contents.as_json())})


def write_shards(
    folder: Path, groups: Iterable[dict[str, np.ndarray]], metadata: dict[str, str] | None = None
) -> list[str]:
    """Writes safetensors files, with an index if there are several, and gives their names."""
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    size = 0

    def write_pending() -> None:
        write_tensors(pending, folder / str(len(shards)), metadata)
        shards.append(list(pending))
        pending.clear()

    for tensors in groups:
        if pending and sum(x.nbytes for x in (pending | tensors).values()) > _SHARD_BYTES:
            write_pending()
        pending |= tensors
        size += sum(x.nbytes for x in tensors.values())
    write_pending()

    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    names = names if len(shards) > 1 else ["model.safetensors"]
    for number, name in enumerate(names):
        (folder / str(number)).replace(folder / name)
    if len(shards) == 1:
        return names
    places = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
    write_texts(folder, {INDEX: as_text({"metadata": {"total_size": size}, "weight_map": places})})
    return [*names, INDEX]


def write_texts(folder: Path, texts: Mapping[str, str | bytes]) -> None:
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)


def write_tensors(tensors: dict[str, np.ndarray], path: Path, metadata: Any) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors makes files that only their owner can read.
    try:
        optional_import("safetensors.numpy").save_file(tensors, path, metadata)
    except optional_import("safetensors").SafetensorError as error:
        raise OSError(one_line(error)) from None
    path.chmod(mode)


def as_text(value: Any) -> str:
    return json.dumps(value, indent=1) + "\n"
