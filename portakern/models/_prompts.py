"""The checks of a request's prompt and limits."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._ops import arguments as check
from portakern.models._blocks.decoder import Decoder
from portakern.models._model import check_model


def check_decoder(model: Any) -> None:
    check_model(model)
    if not isinstance(model, Decoder):
        raise ValueError(f"model must be a decoder, and {model._origin.model_type} is not one.")


def check_count(name: str, count: Any, least: int) -> None:
    if not check.is_integer(count) or count < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {count!r}.")


def check_fit(prompt: int, new: int, room: int, what: str = "the model's context") -> None:
    if prompt + int(new) > room:
        raise ValueError(
            f"A prompt of {prompt} tokens and max_new_tokens={new} do not fit {what} of {room} "
            f"tokens: they need {prompt + int(new)}."
        )


def integers(name: str, value: Any) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} is traced. Generation compiles itself; call it outside jax.jit.")
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(
            f"{name} has rows of unequal lengths. Pad them on the right, and pass prompt_lengths."
        ) from None
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, got {check.describe(array)}.")
    return array.astype(np.int64)


def stop_tokens(given: Any, settings: Any) -> np.ndarray:
    given = settings.stop_tokens if given is None else given
    return integers("stop_tokens", list(given) if isinstance(given, Iterable) else [given]).ravel()


def cause_of_nan(model: Decoder) -> str:
    for path, leaf in jax.tree.leaves_with_path(model):
        if not jnp.isfinite(leaf).all():
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            return f"So does the weight {name.removesuffix('.value')}."
    return f"The weights are finite, so a value overflowed {jnp.dtype(model.dtype).name}."
