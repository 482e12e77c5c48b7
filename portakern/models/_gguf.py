"""Reads one tensor of a GGUF file, for a model of the caller's own."""

import contextlib
import difflib
import os

import jax

from portakern._checkpoints.gguf.blocks import Tensor
from portakern._checkpoints.gguf.container import open_container
from portakern._quant import QuantizedArray
from portakern.device._placement import Placement
from portakern.models._layout import Layout


def load_gguf_weight(
    path: str | os.PathLike[str], name: str, *, device: Placement
) -> jax.Array | QuantizedArray:
    """Reads one tensor of a GGUF file of any architecture, as the weight that `pk.matmul` takes.

    Args:
      path: the file, or the first part of a split one.
      name: the file's name for the tensor, such as "blk.0.ffn_up.weight".
      device: as in `load`. A mesh gets a whole copy on each device.

    Returns:
      [K, N], or [experts, K, N]: a `QuantizedArray` with the file's exact values, or floats. A
      vector is as it is stored. The columns keep the file's order, so Llama's queries and keys
      need `pk.rope(..., interleaved=True)`.
    """
    if not isinstance(path, str | os.PathLike) or not isinstance(name, str):
        raise ValueError(f"path must be a path and name a string; got {path!r} and {name!r}.")
    sharding = Layout.of(device).whole
    with contextlib.ExitStack() as files:
        tensors = open_container(path, files).tensors
        if name not in tensors:
            nearest = ", ".join(difflib.get_close_matches(name, tensors, cutoff=0)) or "none"
            raise ValueError(f"{path} has no tensor {name}. The nearest names are: {nearest}.")
        tensor = Tensor(tensors[name])
        tensor.check_type()
        value = tensor.read()
    if isinstance(value, QuantizedArray):
        value = value._with_float_scales()
    elif value.ndim > 1:
        value = value.mT
    return jax.device_put(value, sharding)  # type: ignore[no-any-return]
