"""Loads a checkpoint, a tensor at a time, straight onto its device."""

import contextlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from portakern._checkpoints.peft import locate
from portakern._checkpoints.tokenizer import Tokenizer, read_tokenizer
from portakern._checkpoints.tokenizer.files import Kept
from portakern._ops.compute_formats import fastest_on
from portakern._ops.matmul.rounding import check_compute_format
from portakern._quant import QuantizedArray, formats
from portakern._quant.inputs import check_input_format
from portakern._quant.quantize import Recipe, quantize_unchecked
from portakern._quantize_weights.calibrate import Progress, with_bar
from portakern.device._detection import get_device, platform_of
from portakern.device._placement import Placement
from portakern.models._adapter_export import convolutions_of
from portakern.models._adapters import dense_factors, open_adapted
from portakern.models._base_weights import Base, checksum, remember, stamps_of
from portakern.models._calibrate import calibrated, checked_tokens
from portakern.models._exported_codes import exported_codes
from portakern.models._layout import Layout
from portakern.models._model import Model, build
from portakern.models._narrow_weights import NarrowParam, is_narrow
from portakern.models._plan import Item, plan
from portakern.models._slots import Role
from portakern.nnx._lora import adapt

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
    compute_format: str | None = None,
    calibration: Any = None,
    adapter: str | os.PathLike[str] | None = None,
    revision: str | None = None,
) -> Any:
    """Loads a checkpoint of any family in docs/models.md, or of one that was registered.

    Args:
      source: a folder with config.json and safetensors weights, a hub name or a .gguf file. Weights
        that are already quantized are repacked, with no value changed. If it holds a LoRA adapter,
        that is added, to the weights beside it or else to the base that it names.
      device: a name such as "cpu" or "cuda:1", a `jax.Device` or a `DeviceInfo`. A mesh shards the
        weights along its axis "model", or else its last; a `NamedSharding`, along the axes that
        its spec names.
      dtype: of the weights and the activations. None keeps the weights as they are stored, and
        computes in float32 on the CPU and in bfloat16 elsewhere. A gradient in weights that are
        stored in 16 bits is then refused.
      quantize: a format of `pk.quantize`, such as "int4", applied to each matrix as it is read. The
        embedding and the output head keep at least 8 bits. The export of a model that was loaded
        with this format, or quantized to it, is not rounded again: it gives that model.
      input_format: as in `pk.matmul`, for every matrix but a router.
      compute_format: as in `pk.accelerate`, for the float matrices but a router, for attention
        and for the loss. `save` and `export` do not record it.
      calibration: integer tokens [B, T] of text like that which the model will see. `quantize`
        then chooses the codes by GPTQ, which loses less than rounding each to the nearest.
      adapter: a folder or a hub name with a LoRA adapter of PEFT's, to add as `pk.nnx.add_lora`
        would. The weights may be quantized.
      revision: a branch, a tag or a commit of a hub name. None is the main branch, as it was when
        it was first downloaded.

    Returns:
      An `nnx.Module`. For a decoder, `model(tokens)` gives logits [B, T, V], and
      `model.loss(tokens)` the mean next-token loss. docs/encoders.md has the other kinds' calls.

    Raises:
      ValueError, OSError: naming the file that is missing, damaged or not supported.
    """
    arguments = source, device, dtype, quantize, input_format, iter, revision
    return load_with_progress(
        *arguments, compute_format=compute_format, calibration=calibration, adapter=adapter
    )


def load_tokenizer(source: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """Loads a tokenizer and its chat template, from a folder, a hub name or a GGUF file.

    Args:
      source: as in `load`.
      revision: likewise.

    Returns:
      An object with `encode(text)`, `encode_chat(messages)`, `decode(tokens)` and `stream()`.
    """
    try:
        return read_tokenizer(source, revision)
    except FileNotFoundError:  # An adapter's folder may leave it to the base.
        return read_tokenizer(*locate(source, revision).tokenizer())


def load_with_progress(
    source: str | os.PathLike[str],
    device: Placement,
    dtype: Any,
    quantize: str | Recipe | None,
    input_format: str | None,
    track: Callable[[list[Item]], Iterable[Item]],
    revision: str | None = None,
    *,
    compute_format: str | None = None,
    calibration: Any = None,
    adapter: str | os.PathLike[str] | None = None,
    track_calibration: Progress = with_bar,
) -> Model:
    """An item's parameter is set by the time that `track` is asked for the next."""
    layout, dtype, recipe = Layout.of(device), _checked_dtype(dtype), _checked_recipe(quantize)
    check_input_format(input_format)
    check_compute_format(compute_format)
    if platform_of(layout.local_device) != get_device():
        # Tracing would choose for the default device.
        compute_format = fastest_on(layout.local_device, compute_format)
    if calibration is not None and recipe is None:
        raise ValueError('calibration chooses the codes of a format; pass one, as quantize="int4".')
    tokens = None if calibration is None else checked_tokens(calibration)
    usual = jnp.float32 if platform_of(layout.local_device) == "cpu" else jnp.bfloat16
    location = locate(source, revision, adapter)
    with contextlib.ExitStack() as files:
        opened, lora = open_adapted(location, files)
        computed = next(x for x in (dtype, opened.dtype, usual) if x is not None)
        model = build(
            opened.origin, opened.settings, jnp.dtype(computed), input_format, compute_format
        )
        model._tokenizer = Kept.of(*location.tokenizer())
        items = plan(model, opened)
        model._convolutions = convolutions_of(model)  # type: ignore[attr-defined]
        factors = {} if lora is None else dense_factors(lora, model)
        if input_format is None and opened.input_formats:
            for item in (item for item in items if item.role is not Role.VECTOR):
                item.layer.input_format = opened.input_formats.get(item.entries[0].name)
        if recipe is not None:
            _refuse_quantized(items)
        format = None if recipe is None else recipe.row.name
        codes = None
        if not isinstance(quantize, Recipe):
            codes = exported_codes(opened, model, items, format, input_format, files)
        if codes is not None and tokens is None:
            recipe = None  # What was floats in the exported model stays so.
        matrices = {}
        if recipe is not None and tokens is not None:
            where = layout.local_device
            matrices = calibrated(opened, model.dtype, recipe, tokens, where, track_calibration)
        stamps = stamps_of({entry.path for entry in opened.tensors.values()})
        checksums, summing = {}, files.enter_context(ThreadPoolExecutor(1))
        for item in track(items):
            value: Any
            if item.is_from_adapter:
                value = _as_stored(item, np.float32)
            elif codes and item.path in codes:
                value = codes[item.path].read()
            elif recipe is None or not item.role.is_quantized:
                value = _as_stored(item, dtype)
            elif item.path in matrices:
                value = matrices.pop(item.path)
            else:
                value = _quantized(item, recipe, layout.local_device)
            value = layout.as_kept(value)
            summed = summing.submit(checksum, value, item)  # while it is being placed
            # Without the wait, host copies would pile up behind slow transfers.
            value = jax.block_until_ready(layout.place(value, item, model._config))
            item.parameter.set_value(value)
            attribute = item.path.rpartition(".")[2]
            if item.is_from_adapter:  # PEFT trains these with the factors.
                setattr(item.layer, attribute, nnx.LoRAParam(value))
            else:
                checksums[item.path] = summed.result()
                if dtype is None and is_narrow(value):
                    setattr(item.layer, attribute, NarrowParam(value))
            del value
    for item in (item for item in items if item.path in factors):
        adapt(item.layer, *factors[item.path])
    name = _lasting_name(location.base)
    remember(model, Base(name, location.revision, opened.wrapper, format, checksums, stamps))
    return model


def _lasting_name(source: str | os.PathLike[str]) -> str:
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else path


def _checked_recipe(quantize: str | Recipe | None) -> Recipe | None:
    if quantize is None or isinstance(quantize, Recipe):
        return quantize
    return Recipe.of(formats.lookup(quantize, "quantize").name)


def _refuse_quantized(items: list[Item]) -> None:
    for entry in (entry for item in items for entry in item.entries if entry.format):
        raise ValueError(
            f"{entry.path}: tensor {entry.name} is already quantized, as {entry.format}. Load it "
            "without `quantize`, or quantize the float checkpoint."
        )


def _checked_dtype(dtype: Any) -> Any:
    if dtype is None:
        return None
    with contextlib.suppress(TypeError):
        if jnp.dtype(dtype).name in _DTYPES:
            return jax.dtypes.canonicalize_dtype(dtype)
    raise ValueError(f"dtype must be None or one of {', '.join(_DTYPES)}; got {dtype!r}.")


def _as_stored(item: Item, dtype: Any) -> np.ndarray | QuantizedArray:
    array = item.read()
    if isinstance(array, QuantizedArray):
        return array
    array = array if dtype is None else array.astype(dtype, copy=False)
    return array.mT if item.role.is_transposed else array


def _quantized(item: Item, recipe: Recipe, device: jax.Device) -> Any:
    if item.role in _KEPT_AT_8_BITS and recipe.row.bits < 8:
        recipe = Recipe.of("int8")
    with jax.set_mesh(None):  # The caller's mesh would refuse work on one device.
        stored = jax.device_put(item.read(), device)
        quantized, finite = quantize_unchecked(stored, recipe, transposed=True)
    if not finite:
        faulty = (e for e in item.entries if not np.isfinite(np.asarray(e.read())).all())
        entry = next(faulty, item.entries[0])
        raise ValueError(
            f"{entry.path}: tensor {entry.name} holds NaN or infinity, which cannot be quantized."
        )
    return quantized
