"""Attention over a sharded sequence: one device's numbers, from keys that are never gathered."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.helpers import assert_close, compiled, native_calls
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import portakern as pk

KINDS = {"explicit": AxisType.Explicit, "automatic": AxisType.Auto}
RNG = np.random.default_rng(0)
B, T, N = 2, 16, 4
SEQUENCE = P(None, ("a", "b"))


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def tensors(queries=T, keys=T):
    return {
        "query": floats(B, queries, N, 8),
        "key": floats(B, keys, 2, 8),
        "value": floats(B, keys, 2, 4),
    }


def ints(*values):
    return np.array(values, np.int32)


CAUSAL = {"is_causal": True}
PADDING = np.where(np.arange(T)[:, None] < 13, floats(T, T), -1e9).astype(np.float32)
LENGTHS = {"query_seq_lengths": ints(11, 16), "key_value_seq_lengths": ints(5, 14)}
SEGMENTS = np.sort(RNG.integers(0, 3, (B, T), np.int32))
# The arrays, the settings, and the specs that differ from the usual ones.
CASES = {
    "causal": (tensors(), CAUSAL, {}),
    "full": (tensors(8), {}, {}),
    "lengths": (tensors() | LENGTHS | {"sinks": floats(N)}, CAUSAL, {}),
    "decode": (
        tensors(1) | {"query_offset": ints(6, 15), "sinks": floats(N)},
        CAUSAL,
        {"query": P()},
    ),
    "segments": (tensors() | {"segment_ids": SEGMENTS}, CAUSAL | {"logits_soft_cap": 2.0}, {}),
    "window": (tensors(), CAUSAL | {"local_window_size": (3, 0)}, {}),
    "two_sided_window": (tensors(), {"local_window_size": (4, 2)}, {}),
    "wide_window": (tensors(), CAUSAL | {"local_window_size": 11}, {}),
    "offset": (tensors(8) | {"query_offset": ints(8, -3)}, CAUSAL, {}),
    "odd_shards": (tensors(12, 12), CAUSAL, {}),
    "one_each": (
        tensors(4, 4) | {"bias": floats(1, N, 4, 1)},
        CAUSAL,
        {"bias": P(None, None, ("a", "b"))},
    ),
    "bias": (
        tensors() | {"bias": floats(B, 1, T, T), "scale": np.float32(0.3)},
        CAUSAL,
        {"bias": P(None, None, ("a", "b"))},
    ),
    "filled_rows": (tensors() | {"bias": PADDING}, {}, {"bias": P(("a", "b"))}),
    "key_mask": (
        tensors() | {"mask": floats(B, 1, 1, T) > 0, "bias": floats(1, N, 1, T)},
        CAUSAL,
        dict.fromkeys(("mask", "bias"), P(None, None, None, ("a", "b"))),
    ),
    "whole_keys": (tensors(), CAUSAL, {"key": P(), "value": P()}),
    "two_axes": (
        tensors() | {"bias": floats(1, 1, T, T), "sinks": floats(N)},
        CAUSAL,
        {
            "query": P(None, "a"),
            "key": P(None, "b"),
            "value": P(None, "b"),
            "bias": P(None, None, "a"),
        },
    ),
    "with_heads": (tensors(), CAUSAL, dict.fromkeys(tensors(), P(None, "b", "a"))),
    "with_batch": (tensors() | LENGTHS, CAUSAL, dict.fromkeys(tensors(), P("b", "a"))),
    "axes_reversed": (tensors(), CAUSAL, dict.fromkeys(tensors(), P(None, ("b", "a")))),
    "dropout": (tensors(), CAUSAL | {"dropout_rate": 0.3, "dropout_key": np.uint32([1, 2])}, {}),
}
USUAL = {("causal", "native"), ("decode", "native"), ("lengths", "xla"), ("bias", "native")}


def mesh_of(kind, shape=(2, 2)):
    devices = jax.devices()[: shape[0] * shape[1]]
    return jax.make_mesh(shape, ("a", "b"), (KINDS[kind],) * 2, devices=devices)


def placed(arrays, mesh, specs=None):
    specs = dict.fromkeys(("query", "key", "value", "segment_ids"), SEQUENCE) | (specs or {})
    return {n: jax.device_put(a, NamedSharding(mesh, specs.get(n, P()))) for n, a in arrays.items()}


def with_gradients(arrays, **settings):
    varied = {
        name: array for name, array in arrays.items() if jnp.isdtype(array.dtype, "real floating")
    }

    def attend(varied):
        return pk.dot_product_attention(**arrays | varied, **settings, return_residual=True)

    out, pull_back, residual = jax.vjp(attend, varied, has_aux=True)
    return out, jnp.maximum(residual, -99), pull_back(jnp.cos(out))[0]


def run(function, arrays, mesh):
    with jax.set_mesh(mesh):
        program = compiled(function, arrays)
        return program(arrays), program.as_text()


@functools.cache
def on_one_device(case):
    arrays, settings, _ = CASES[case]
    return compiled(functools.partial(with_gradients, **settings), arrays)(arrays)


def combinations():
    for i, case in enumerate(CASES):
        for j, kind in enumerate(KINDS):
            kernel = "native" if case == "causal" or (i + j) % 2 == 0 else "xla"
            marks = [] if (case, kernel) in USUAL else [pytest.mark.thorough]
            yield pytest.param(case, kind, kernel, marks=marks)


@pytest.mark.parametrize(("case", "kind", "kernel"), list(combinations()))
def test_a_sharded_sequence_matches_one_device(case, kind, kernel):
    arrays, settings, specs = CASES[case]
    mesh = mesh_of(kind)
    with pk.use(kernel):
        got, text = run(
            functools.partial(with_gradients, **settings), placed(arrays, mesh, specs), mesh
        )
    assert_close(got, on_one_device(case))
    assert "all-gather" not in text
    ran = {"portakern_attention", "portakern_attention_backward"} <= set(native_calls(text))
    assert ran == (kernel == "native" and case != "dropout")
