"""Quantizes a checkpoint's matrices from the inputs that some tokens give them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._ops import arguments as check
from portakern._quant import QuantizedArray
from portakern._quant.quantize import Recipe
from portakern._quant.view import Folding
from portakern._quantize_weights.calibrate import Progress, calibrate
from portakern._quantize_weights.pending import Pending
from portakern.models._blocks.tokens import check_vocabulary
from portakern.models._model import build
from portakern.models._open import Opened
from portakern.models._plan import Item, plan
from portakern.models._slots import Role

_BATCH_TOKENS = 2048  # enough for fast products, while attention's temporaries stay small


def checked_tokens(calibration: Any) -> np.ndarray:
    expected = "calibration must be integer tokens [batch, length], with at least one"
    try:
        tokens = np.asarray(calibration)
    except ValueError:
        raise ValueError(f"{expected}; its rows differ in length.") from None
    if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer) or not tokens.size:
        got = "text; encode it" if tokens.dtype.kind == "U" else check.describe(tokens)
        raise ValueError(f"{expected}; got {got}.")
    return tokens


def calibrated(
    opened: Opened,
    dtype: Any,
    recipe: Recipe,
    tokens: np.ndarray,
    device: jax.Device,
    progress: Progress,
) -> dict[str, QuantizedArray]:
    """Each matrix by its path. A float one is read when the tokens reach it, and then let go."""
    if hasattr(opened.settings, "vocabulary_size"):
        check_vocabulary(tokens, opened.settings)
    model, matrices = build(opened.origin, opened.settings, dtype), {}

    def read(item: Item) -> jax.Array:
        array: Any = item.read()
        return jax.device_put(array.mT if item.role.is_transposed else array, device)

    with jax.set_mesh(None), jax.default_device(device):
        for item in plan(model, opened):
            if item.role is Role.MATRIX:
                shape = item.parameter.get_value().shape
                folding = Folding(shape, tuple(range(len(shape) - 2)), (len(shape) - 2,))
                floats = jax.ShapeDtypeStruct(shape, dtype)
                matrices[item.path] = Pending(
                    item.name, floats, folding, recipe, partial(read, item)
                )
            item.parameter.set_value(matrices.get(item.path) or read(item))
        rows = max(_BATCH_TOKENS // tokens.shape[1], 1)
        batches = np.split(tokens.astype(np.int32), range(rows, len(tokens), rows))
        calibrate(lambda model, tokens: model(tokens), model, [(x,) for x in batches], progress)
    return {path: matrix.result() for path, matrix in matrices.items()}
