"""Whole models for accelerator.py, with random weights, so that nothing is downloaded."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import plain_decoder
from accelerator_workloads import PLAIN
from flax import nnx

import portakern as pk
from portakern._trials.probe import Floats, Integers, Model
from portakern.models._model import Origin, build
from portakern.models.extend import Config, Decoder
from portakern.models.families import llama

_STEPS = 32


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


def seconds_a_step(model: Decoder, requests: int, length: int) -> float:
    """The engine's, once it has read every prompt of `length` tokens and compiled its programs."""
    room = model._config.context_length
    engine = pk.models.Engine(
        model, cache_tokens=max(requests * room // 4, room), max_requests=requests
    )
    prompts = np.random.default_rng(0).integers(
        model._config.vocabulary_size, size=(requests, length)
    )
    waiting = {engine.add(row, max_new_tokens=room - length, stop_tokens=()) for row in prompts}
    while waiting:
        waiting -= {event.request for event in engine.step()}
    engine.step()
    start, tokens = time.perf_counter(), 0
    while tokens < _STEPS * requests:
        tokens += len(engine.step())
    return (time.perf_counter() - start) * requests / tokens


def training_steps(sizes: Model, dtype: str) -> tuple[dict[str, Callable[..., Any]], Any]:
    """The loss and its gradients for two layers in plain JAX, by each way to run them."""
    weights = plain_decoder.weights_of(model_maker(sizes, 2, dtype, None)())
    tokens = Integers(sizes.context, sizes.vocabulary)(jax.random.key(0))[None]
    loss = plain_decoder.Decoder(sizes.width // sizes.heads).loss
    losses = {
        PLAIN: loss,
        "accelerated": pk.accelerate(loss),
        "accelerated, FP8": pk.accelerate(loss, compute_format="fp8"),
    }
    return {name: jax.jit(jax.value_and_grad(f)) for name, f in losses.items()}, (weights, tokens)
