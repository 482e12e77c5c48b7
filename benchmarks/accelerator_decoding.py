"""Whole-model decoding for accelerator.py, with random weights, so that nothing is downloaded."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from portakern._trials.probe import Floats, Model
from portakern.models._model import Origin, build
from portakern.models._sampling import Picker
from portakern.models._session import LONGEST_BURST, Session
from portakern.models.extend import Config, Decoder
from portakern.models.families import llama

STEPS = LONGEST_BURST


def model_maker(sizes: Model, layers: int, dtype: str, format: str | None) -> Callable[[], Decoder]:
    """Makes a Llama whose weights have the types that `load(quantize=format)` gives them."""
    settings = {
        "model_type": "llama",
        "hidden_size": sizes.width,
        "intermediate_size": sizes.hidden,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.key_heads,
        "num_hidden_layers": layers,
        "vocab_size": sizes.vocabulary,
        "max_position_embeddings": sizes.context,
        "tie_word_embeddings": False,
    }
    config = llama.read(Config(None, settings))
    compiled = functools.cache(lambda *how: jax.jit(Floats(*how)))

    def weight(layer: str, shape: tuple[int, ...], seed: int) -> Any:
        if len(shape) == 1:
            return jnp.ones(shape, dtype)
        shape = shape[::-1] if format and layer == "embed" else shape
        stored = "int8" if format and layer in ("embed", "head") else format or dtype
        return compiled(shape, stored, shape[0])(jax.random.key(seed))

    def make() -> Any:
        model = build(Origin("llama"), config, jnp.dtype(dtype))
        parameters = [(p, v) for p, v in nnx.iter_graph(model) if isinstance(v, nnx.Param)]
        for seed, (path, parameter) in enumerate(parameters):
            parameter.set_value(weight(str(path[0]), parameter.get_value().shape, seed))
        return model

    return make


def decoder_of(model: Decoder, position: int) -> Callable[[], np.ndarray]:
    """Makes `STEPS` greedy steps from `position`, by the program that `generate` uses."""
    session = Session(model, 1, position + STEPS)
    never = np.zeros(model._config.vocabulary_size, bool)
    picker = jax.device_put(Picker.start(None, never, 1), session.home)
    return lambda: session.decode(picker, np.full(1, position, np.int32), STEPS)[1]
