"""The codes that an export keeps beside its floats, since rounding those again would move them."""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from portakern._checkpoints.checkpoint import Entry
from portakern._checkpoints.safetensors import open_file
from portakern._checkpoints.saved import weights
from portakern._checkpoints.saved.manifest import record
from portakern._checkpoints.saved.writer import as_text, write_shards, write_texts
from portakern._checkpoints.source import Source, read_json
from portakern._quant import QuantizedArray

KEY = "portakern_codes"  # in config.json
# Some programs read every safetensors file at the top of a folder as the model's.
FOLDER = "codes"
RECORDS = f"{FOLDER}/weights.json"


def write_codes(
    draft: Path, values: Iterable[tuple[str, np.ndarray | QuantizedArray]]
) -> tuple[dict[str, object], list[str]]:
    """Gives the weights' records, and the files' names."""
    records: dict[str, object] = {}

    def described(name: str, value: np.ndarray | QuantizedArray) -> dict[str, np.ndarray]:
        records[name], tensors = weights.describe(name, value, None)
        return tensors

    (draft / FOLDER).mkdir()
    names = write_shards(draft / FOLDER, (described(*pair) for pair in values))
    return records, [f"{FOLDER}/{name}" for name in names]


def checksums_of(tensors: Mapping[str, np.ndarray]) -> dict[str, int]:
    return {name: _checksum(x) for name, x in tensors.items() if x.ndim > 1}


def write_records(
    draft: Path, records: dict[str, object], files: list[str], floats: dict[str, int]
) -> None:
    """`floats` are the checksums of the matrices that the codes go with."""
    shards = [name for name in files if name.endswith(".safetensors")]
    write_texts(draft, {RECORDS: as_text({"files": shards, "floats": floats, "weights": records})})


def open_codes(
    folder: Source, find: Callable[[str], Entry | None], files: contextlib.ExitStack
) -> dict[str, weights.Weight] | None:
    """By the parameters' paths. None if another program has left them out or changed the floats."""
    if (path := folder.find(RECORDS)) is None:
        return None
    file = record(path, read_json(path), ("files", "floats", "weights"))
    for name, checksum in file.section("floats").values.items():
        entry = find(name)
        if entry is None or entry.format or _checksum(np.asarray(entry.read())) != checksum:
            return None

    def is_inside(names: object) -> bool:
        return isinstance(names, list) and all(Path(str(x)).parent == Path(FOLDER) for x in names)

    shards = file.expect("files", None, is_inside, f"a list of files in {FOLDER}")
    tensors = {k: x for name in shards for k, x in open_file(folder.require(name), files).items()}
    return weights.open_weights(path, file.section("weights").values, tensors)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)
