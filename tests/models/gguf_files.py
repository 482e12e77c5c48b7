"""The GGUF files that make_gguf_fixtures.py wrote, read and altered by the `gguf` package."""

import functools
from pathlib import Path

import gguf
import numpy as np
from models.checkpoints import REMOVE

FOLDER = Path(__file__).parent / "fixtures_gguf"
MODELS = ("llama", "mixtral", "qwen2", "qwen3", "qwen3moe")
TYPES = ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K")


@functools.cache
def reader(name):
    return gguf.GGUFReader(FOLDER / f"{name}.gguf")


def stored(name):
    """Each tensor's data and type."""
    return {t.name: (np.array(t.data), t.tensor_type) for t in reader(name).tensors}


def floats(values):
    return np.asarray(values, np.float32), gguf.GGMLQuantizationType.F32


def rewritten(name, folder, keys=(), tensors=(), **options):
    """A copy with some keys and tensors changed, added or removed. Returns its first part."""
    fields = {k: f for k, f in reader(name).fields.items() if not k.startswith("GGUF.")}
    values = {key: (field.contents(), field.types[0]) for key, field in fields.items()}
    for key, value in dict(keys).items():
        values[key] = (value, None if value is REMOVE else gguf.GGUFValueType.get_type(value))
    architecture = values.pop("general.architecture")[0]
    writer = gguf.GGUFWriter(folder / "modèle d'été.gguf", architecture, **options)
    for key, (value, kind) in values.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not REMOVE:
            writer.add_key_value(key, value, kind)
    for key, tensor in (stored(name) | dict(tensors)).items():
        if tensor is not REMOVE:
            writer.add_tensor(key, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("modèle*.gguf"))
