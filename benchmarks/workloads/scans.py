"""Recurrences along a sequence."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from step_models.torch_sequences import scan as torch_scan
from timing import PYTORCH

import portakern as pk

from .workload import (
    Workload,
    beside_pytorch,
    jax_rivals,
    normal,
    random,
    rotating,
    torch_with_gradients,
    with_gradients,
)


def gated_delta_rule(tokens: int = 2048, backward: bool = False) -> Workload:
    """At Qwen3-Next's sizes, beside the chunked form that Transformers runs on a CPU."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    key_heads, heads, size = 16, 32, 128
    query, key = (normal(1, tokens, key_heads, size, scale=size**-0.5) for _ in "qk")
    log_decay, beta = random.random((2, 1, tokens, heads), np.float32)
    arrays = [query, key, normal(1, tokens, heads, size), -log_decay / 8, beta]

    def plain(*arrays: Any) -> Any:
        def step(state: Any, token: Any) -> Any:
            query, key, value, log_decay, beta = token
            query, key = (x.repeat(heads // key_heads, 0)[..., None] for x in (query, key))
            state *= jnp.exp(log_decay)[:, None, None]
            state += key * (beta[:, None] * (value - (key * state).sum(1)))[:, None]
            return state, (query * state).sum(1) * size**-0.5

        # Without the runs, its gradient would keep a state for every token.
        run = jax.checkpoint(functools.partial(jax.lax.scan, step))
        runs = [array.reshape(-1, 32, *array.shape[2:]) for array in arrays]
        return jax.lax.scan(run, jnp.zeros((heads, size, size)), runs)[1].reshape(arrays[2].shape)

    def first(function: Any) -> Any:
        return lambda *arrays: function(*arrays)[0]

    ours, theirs, peer = first(pk.gated_delta_rule), plain, first(torch_chunk_gated_delta_rule)
    if backward:
        arrays.append(normal(*arrays[2].shape))
        ours, theirs = with_gradients(ours, 5), with_gradients(theirs, 5)
        peer = torch_with_gradients(peer, 5)
    rivals = jax_rivals(ours, theirs, [arrays])
    rivals[PYTORCH] = rotating(peer, [list(map(torch.tensor, arrays))])
    flops = 6 * tokens * heads * size * size * (3 if backward else 1)
    return Workload(rivals, PYTORCH, flops, sum(array.nbytes for array in arrays))


def _in_jax(decay: jax.Array, x: jax.Array) -> jax.Array:
    def combine(p: tuple[jax.Array, ...], q: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        return p[0] * q[0], q[0] * p[1] + q[1]

    return jax.lax.associative_scan(combine, (decay, x), axis=1)[1]


def linear_scan(shape: tuple[int, int, int], backward: bool = False) -> Workload:
    forms = lambda *arrays: pk.linear_scan(*arrays)[0], _in_jax, torch_scan
    arrays = random.random(shape, np.float32), normal(*shape)
    return beside_pytorch(forms, arrays, 2 * arrays[0].size, backward)


def selective_scan(shape: tuple[int, int, int], backward: bool = False) -> Workload:
    """With 16 states for each feature, as Mamba has."""

    def written_with(exp: Callable[..., Any], scan: Callable[..., Any]) -> Callable[..., Any]:
        def run(x: Any, step: Any, a: Any, b: Any, c: Any) -> Any:
            states = scan(exp(step[..., None] * a), (step * x)[..., None] * b[:, :, None])
            return (states @ c[..., None])[..., 0]

        return run

    peers = written_with(jnp.exp, _in_jax), written_with(torch.exp, torch_scan)
    step, a = random.random(shape, np.float32), -random.random((shape[2], 16), np.float32)
    arrays = normal(*shape), step, a, normal(*shape[:2], 16), normal(*shape[:2], 16)
    forms = lambda *arrays: pk.selective_scan(*arrays)[0], *peers
    return beside_pytorch(forms, arrays, 6 * 16 * step.size, backward)
