"""Attention over a sharded sequence: one device's numbers, from keys that are never gathered."""

import functools
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from device.support import run_python
from dispatch.helpers import assert_close, compiled, native_calls
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import portakern as pk
from portakern._dispatch.rules.splits import Split
from portakern._ops.attention.schedule import Schedule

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
    "score_mod": (
        tensors() | {"table": floats(N, 2 * T)},
        CAUSAL | {"score_mod": lambda table, s, b, h, q, k: jnp.tanh(s) + table[h, k - q + T]},
        {},
    ),
    "mask_mod": (
        tensors(8) | {"table": SEGMENTS, "query_offset": ints(8, 3)},
        {"mask_mod": lambda table, b, h, q, k: (table[b, q] == table[b, k]) | (k == h)},
        {},
    ),
}
USUAL = ("causal", "decode")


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
        given = arrays | varied | settings
        table = given.pop("table", None)
        for name in given.keys() & {"score_mod", "mask_mod"}:
            given[name] = functools.partial(given[name], table)
        return pk.dot_product_attention(**given, return_residual=True)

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
    """Both kinds of mesh run the same ring, so the cases take turns."""
    yield "causal", "automatic", "native"
    for i, case in enumerate(CASES):
        marks = [] if case in USUAL else [pytest.mark.thorough]
        yield pytest.param(case, list(KINDS)[i % 2], "xla" if i % 7 == 2 else "native", marks=marks)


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


def test_memory_on_a_device_falls_as_devices_are_added():
    def footprint(shape):
        sharding = NamedSharding(mesh_of("explicit", shape), SEQUENCE)
        array = jax.ShapeDtypeStruct((1, 16_384, 4, 64), jnp.float32, sharding=sharding)
        attend = functools.partial(with_gradients, **CAUSAL)
        memory = compiled(attend, dict.fromkeys(tensors(), array)).memory_analysis()
        return (
            memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
        )

    one, two, four = map(footprint, [(1, 1), (2, 1), (2, 2)])
    assert four < 0.65 * min(one, two)


@pytest.mark.parametrize("shards", [2, 3, 4, 8])
def test_every_shard_has_the_same_causal_work_and_every_visible_pair_is_met_once(shards):
    split, length = Split(("a",), (("a", shards),)), 4
    array = np.zeros((1, length))
    options = {"is_causal": True, "local_window_size": None, "query_offset": 0}
    schedule = Schedule.of(split, split, {"query": array, "key": array, **options})
    causal = np.tri(shards * length, dtype=int)
    met = np.zeros_like(causal)
    for hop in schedule.hops:
        work = set()
        for shard in range(shards):
            blocks = [
                tuple(slice(int(c.start), int(c.start) + c.size) for c in (pair.rows, pair.columns))
                for pair in schedule.pairs(np.int32(hop) if hop else 0, shard, shard)
            ]
            work.add((len(blocks), sum(causal[block].sum() for block in blocks)))
            for block in blocks:
                met[block] += causal[block]
        assert len(work) == 1
    np.testing.assert_array_equal(met, causal)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "transformed",
    [
        lambda f: lambda a: jax.jvp(f, (a,), (a,)),
        lambda f: jax.grad(lambda a: jnp.sin(jax.grad(lambda a: jnp.sin(f(a)).sum())(a)).sum()),
        lambda f: jax.grad(lambda a: jnp.sin(jax.vmap(f)(jnp.stack([a, -a]))).sum()),
    ],
    ids=["jvp", "second_derivative", "vmap"],
)
def test_the_ring_under_other_transformations(transformed):
    def of(attention):
        return transformed(lambda x: attention(x, x * 2, -x, is_causal=True))

    x, mesh = floats(1, 8, 1, 4), mesh_of("explicit")
    got, _ = run(of(pk.dot_product_attention), placed({"query": x}, mesh)["query"], mesh)
    assert_close(got, compiled(of(jax.nn.dot_product_attention), x)(x))


@pytest.mark.thorough
def test_the_ring_runs_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def start(process):
        arguments = "-m", "dispatch.ring_process", address, str(process)
        return run_python(*arguments, timeout=300, JAX_NUM_CPU_DEVICES="2")

    with ThreadPoolExecutor(2) as pool:
        assert [out.splitlines()[-1] for out in pool.map(start, range(2))] == ["equal"] * 2
