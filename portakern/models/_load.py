"""Loads a checkpoint, a tensor at a time, straight onto its device."""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._checkpoints.config import read_config
from portakern._checkpoints.safetensors import open_tensors
from portakern._checkpoints.source import Source
from portakern._checkpoints.tokenizer import Tokenizer, read_tokenizer
from portakern._quant import formats
from portakern._quant.formats import Format
from portakern._quant.inputs import check_input_format
from portakern._quant.quantize import Recipe, quantize_unchecked
from portakern.device._detection import platform_of
from portakern.device._placement import Placement
from portakern.models._decoder import Decoder
from portakern.models._layout import Layout
from portakern.models._plan import Item, Role, plan

_DTYPES = ("float32", "bfloat16", "float16", "float64")
# These two touch every token's logits, and suffer most from narrow codes.
_KEPT_AT_8_BITS = (Role.EMBEDDING, Role.HEAD)


def load(
    source: str | os.PathLike[str],
    *,
    device: Placement,
    dtype: Any = None,
    quantize: str | None = None,
    input_format: str | None = None,
) -> Decoder:
    """Loads a Llama, Mistral, Mixtral, Qwen2, Qwen3 or Qwen3-MoE checkpoint.

    Args:
      source: a folder with config.json and safetensors weights, or a hub name.
      device: a name such as "cpu" or "cuda:1", a `jax.Device` or a `DeviceInfo`. A mesh shards the
        weights along its axis "model", or else its last; a `NamedSharding`, along the axes that
        its spec names.
      dtype: of the weights and the activations. None keeps the weights as they are stored, and
        computes in float32 on the CPU and in bfloat16 elsewhere.
      quantize: "int4" or "int8", applied to each matrix as it is read. The embedding and the
        output head keep at least 8 bits.
      input_format: as in `pk.matmul`, for every matrix but a router.

    Returns:
      An `nnx.Module`. `model(tokens)` gives logits [B, T, V], and `model.loss(tokens)` the mean
      next-token loss.

    Raises:
      ValueError, OSError: naming the file that is missing, damaged or not supported.
    """
    return load_with_progress(source, device, dtype, quantize, input_format, iter)


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """Loads tokenizer.json and the chat template, from a folder or a hub name.

    Returns:
      An object with `encode(text)`, `encode_chat(messages)` and `decode(tokens)`.
    """
    return read_tokenizer(Source(source))


def load_with_progress(
    source: str | os.PathLike[str],
    device: Placement,
    dtype: Any,
    quantize: str | None,
    input_format: str | None,
    track: Callable[[list[Item]], Iterable[Item]],
) -> Decoder:
    layout, dtype = Layout.of(device), _checked_dtype(dtype)
    row = None if quantize is None else formats.lookup(quantize, "quantize")
    check_input_format(input_format)
    files = Source(source)
    config = read_config(files)
    usual = jnp.float32 if platform_of(layout.local_device) == "cpu" else jnp.bfloat16
    model = Decoder(config, jnp.dtype(usual) if dtype is None else dtype, input_format)
    with contextlib.ExitStack() as open_files:
        for item in track(plan(model, open_tensors(files, open_files), files.name)):
            if row is None or item.role in (Role.VECTOR, Role.ROUTER):
                value = _as_floats(item, dtype)
            else:
                value = _quantized(item, row, layout.local_device)
            item.parameter.set_value(layout.place(value, item.role, config))
    return model


def _checked_dtype(dtype: Any) -> Any:
    if dtype is None:
        return None
    with contextlib.suppress(TypeError):
        if jnp.dtype(dtype).name in _DTYPES:
            return jax.dtypes.canonicalize_dtype(dtype)
    raise ValueError(f"dtype must be None or one of {', '.join(_DTYPES)}; got {dtype!r}.")


def _as_floats(item: Item, dtype: Any) -> np.ndarray:
    array = item.read()
    array = array if dtype is None else array.astype(dtype, copy=False)
    return array if item.role in (Role.VECTOR, Role.EMBEDDING) else array.swapaxes(-1, -2)


def _quantized(item: Item, row: Format, device: jax.Device) -> Any:
    if item.role in _KEPT_AT_8_BITS and row.bits < 8:
        row = formats.lookup("int8")
    stored = jax.device_put(item.read(), device)
    quantized, finite = quantize_unchecked(stored, Recipe.of(row.name), transposed=True)
    if not finite:
        entry = next((e for e in item.entries if not np.isfinite(e.read()).all()), item.entries[0])
        raise ValueError(
            f"{entry.path}: tensor {entry.name} holds NaN or infinity, which cannot be quantized."
        )
    return quantized
