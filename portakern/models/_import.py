"""Imports one quantized layer, for people with a model of their own."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from portakern._checkpoints import quantized
from portakern._checkpoints.quantized import qwix
from portakern._checkpoints.safetensors import DTYPES, open_file, open_tensors
from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import Source
from portakern._quant import QuantizedArray
from portakern.device._placement import Placement
from portakern.models._layout import Layout

_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def import_weight(
    source: Any,
    quantization_config: Mapping[str, Any] | None = None,
    *,
    device: Placement,
    layer: str | None = None,
) -> QuantizedArray:
    """Repacks a layer that another program quantized, without changing a value.

    >>> config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    >>> tensors = {"qweight": np.zeros((8, 16), np.int32), "scales": np.ones((2, 16), np.float16)}
    >>> pk.models.import_weight(tensors, config, device="cpu")
    QuantizedArray(int4[64, 16], group_size=32)

    Args:
      source: a mapping from tensor names to arrays, a folder, a hub name, a .safetensors file, or
        a Qwix `QArray` of shape [..., K, N].
      quantization_config: as in config.json. A folder or a hub name has its own, and a `QArray`
        needs none.
      device: as in `load`. On a mesh the weight is replicated.
      layer: such as "model.layers.0.mlp.down_proj", where `source` has more than one.

    Returns:
      The weight [K, N], or [experts, K, N], for `matmul`, `gated_mlp` and `ragged_dot`. The layer's
      bias is not a part of it.

    Raises:
      ValueError, OSError: naming the setting or the tensor that is missing or wrong.
    """
    sharding = Layout.of(device).whole
    if qwix.is_qarray(source):
        if quantization_config is not None or layer is not None:
            raise ValueError("A QArray takes neither quantization_config nor layer.")
        return jax.device_put(qwix.repack(source), sharding)
    if not isinstance(quantization_config, Mapping | None):
        raise ValueError(
            "quantization_config must be a mapping, as in config.json; got a "
            f"{type(quantization_config).__name__}."
        )
    with contextlib.ExitStack() as files:
        tensors, folder = _open(source, files)
        settings = None
        if quantization_config is not None:
            settings = Settings("quantization_config", dict(quantization_config))
        elif folder is not None:
            settings = quantized.find_settings(folder, tensors)
        if settings is None:
            raise ValueError("quantization_config is needed, since source has none of its own.")
        schemes = quantized.schemes_in(settings)
        return jax.device_put(quantized.match(_pick(tensors, layer), schemes).read(), sharding)


@dataclasses.dataclass(frozen=True)
class _InMemory:
    name: str
    array: Any
    path = "source"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def stored_type(self) -> str:
        return _TYPE_NAMES.get(self.array.dtype, str(self.array.dtype))

    def read(self) -> np.ndarray:
        return np.asarray(self.array)


def _open(source: Any, files: contextlib.ExitStack) -> tuple[Mapping[str, Any], Source | None]:
    if isinstance(source, Mapping):
        for name, array in source.items():
            if not isinstance(name, str) or not isinstance(
                array, np.ndarray | np.generic | jax.Array
            ):
                raise ValueError(
                    f"source must map names to NumPy or JAX arrays; got a {type(array).__name__} "
                    f"for {name!r}."
                )
        return {name: _InMemory(name, array) for name, array in source.items()}, None
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            "source must be a mapping of tensors, a path, a hub name or a Qwix QArray; got a "
            f"{type(source).__name__}."
        )
    if (path := Path(source).expanduser()).is_file():
        return open_file(path, files), None
    folder = Source(source)
    return open_tensors(folder, files), folder


def _pick(tensors: Mapping[str, Any], name: str | None) -> quantized.Layer:
    layers = quantized.layers_in(tensors)
    names = [key for key, layer in layers.items() if quantized.is_quantized(layer)]
    if not names:
        raise ValueError("source holds no quantized layer.")
    if name is None and len(names) == 1:
        return layers[names[0]]
    if name not in names:
        raise ValueError(
            f"layer must name one of source's {len(names)} quantized layers, such as {names[0]!r}; "
            f"got {name!r}."
        )
    return layers[str(name)]
