"""The paged cache: what its conformance cases cannot show."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.helpers import assert_close, compiled, native_calls
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import portakern as pk

KERNELS = [pytest.param("xla", marks=pytest.mark.thorough), "native"]
TABLE, LENGTHS, NEW = np.int32([[4, 1], [0, 3]]), np.int32([7, 1]), np.int32([7, 1])
QUERY, KEY, VALUE = (
    np.random.default_rng(seed).normal(size=(8, *shape)).astype(np.float32)
    for seed, shape in enumerate([(4, 16), (2, 16), (2, 8)])
)


def empty(device="cpu", dtype="float32", pages=5, key_heads=2, **options):
    return pk.PagedCache.empty(
        pages, 4, key_heads, 16, device=device, dtype=dtype, value_dim=8, **options
    )


def step(cache, query, key, value, table=TABLE, lengths=LENGTHS, new=NEW, implementation=None):
    batch = table, lengths, new
    cache = pk.write_cache(cache, key, value, *batch, implementation=implementation)
    return cache, pk.paged_attention(query, cache, *batch, implementation=implementation)


def dense(query, key, value):
    own = np.arange(8) // 7
    logits = jnp.einsum("tnh,snh->nts", query, jnp.repeat(key, 4 // key.shape[1], 1)) / 4
    weights = jax.nn.softmax(logits, where=np.tri(8, dtype=bool) & (own[:, None] == own))
    return jnp.einsum("nts,snv->tnv", weights, jnp.repeat(value, 4 // value.shape[1], 1))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("format", "error"), [(None, 1e-5), ("int8", 0.03), ("fp8", 0.15)])
def test_what_is_written_is_attended_to(kernel, format, error):
    args = empty(format=format), QUERY, KEY, VALUE
    _, out = compiled(functools.partial(step, implementation=kernel), *args)(*args)
    np.testing.assert_allclose(out, jax.jit(dense)(*args[1:]), atol=error)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("stored", ["float16", "bfloat16", "fp8"])
def test_a_donated_cache_is_not_copied_and_memory_ignores_the_capacity(kernel, stored):
    if (kernel, stored) == ("xla", "bfloat16") and jax.__version_info__ < (0, 11):
        pytest.skip("XLA's CPU scatter widens bfloat16 in this jax")
    options = {"format": stored} if stored == "fp8" else {"dtype": stored}
    cache = jax.eval_shape(lambda: empty(pages=1 << 16, **options))
    table = jax.ShapeDtypeStruct((2, 1 << 15), jnp.int32)
    function = jax.jit(functools.partial(step, new=None, implementation=kernel), donate_argnums=0)
    memory = function.lower(cache, QUERY, KEY, VALUE, table).compile().memory_analysis()
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache))
    assert memory.alias_size_in_bytes == size
    assert memory.temp_size_in_bytes < cache.values.size / 4


def test_the_portable_form_reads_only_the_blocks_that_hold_tokens(monkeypatch):
    from portakern._ops.paged import portable

    read, blocks = portable._Problem._read, []

    def counted(self, sequences, places, is_filled):
        jax.debug.callback(lambda places: blocks.append(places.size), places)
        return read(self, sequences, places, is_filled)

    monkeypatch.setattr(portable._Problem, "_read", counted)
    args = QUERY[:1], empty(), np.zeros((1, 1 << 16), np.int32), np.int32([200_000])
    attend = functools.partial(pk.paged_attention, local_window_size=200, implementation="xla")
    jax.block_until_ready(compiled(attend, *args)(*args))
    assert sum(blocks) == 256


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_a_vector_that_is_not_finite_reads_back_as_nan_and_spoils_no_other(kernel, format):
    value = VALUE[:4].copy()
    value[0, 0, 3], value[1, 1, 0], value[2], value[3] = np.nan, np.inf, 0, 3e38
    args = empty(format=format), QUERY[:4], KEY[:4], value, np.arange(4)[:, None], np.ones(4, int)
    _, out = compiled(functools.partial(step, new=None, implementation=kernel), *args)(*args)
    expected = np.where(np.isfinite(value).all(-1, keepdims=True), value, np.nan)
    np.testing.assert_allclose(out, expected.repeat(2, 1), rtol=0.07, atol=0.02)


@pytest.mark.thorough
def test_the_gradient_passes_through_a_cache_of_floats():
    def gradients(f):
        return jax.grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 1, 2))

    args, cache = (QUERY, KEY, VALUE), jax.tree.map(lambda leaf: leaf + np.nan, empty())
    ours = compiled(gradients(lambda *args: step(cache, *args)[1]), *args)
    assert_close(ours(*args), compiled(gradients(dense), *args)(*args))


def test_a_gradient_into_codes_is_refused():
    with pytest.raises(TypeError, match="no gradient into a cache with a format"):
        jax.grad(lambda key: step(empty(format="int8"), QUERY, key, VALUE)[1].sum())(KEY)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("kind", "key_heads"),
    [
        (AxisType.Explicit, 2),
        pytest.param(AxisType.Auto, 2, marks=pytest.mark.thorough),
        pytest.param(AxisType.Explicit, 1, marks=pytest.mark.thorough),
    ],
)
def test_heads_stay_on_their_devices(kernel, kind, key_heads):
    mesh = jax.make_mesh((2,), ("model",), axis_types=(kind,))
    sharding = NamedSharding(mesh, P(None, None, "model" if key_heads == 2 else None, None))
    cache = empty(sharding, key_heads=key_heads, format="int8")
    key, value = KEY[:, :key_heads], VALUE[:, :key_heads]
    args = cache, jax.device_put(QUERY, NamedSharding(mesh, P(None, "model"))), key, value
    program = compiled(functools.partial(step, implementation=kernel), *args)
    cache, out = program(*args)
    assert all(leaf.sharding.is_equivalent_to(sharding, 4) for leaf in jax.tree.leaves(cache))
    assert out.sharding.is_equivalent_to(args[1].sharding, 3)
    assert not any(name in program.as_text() for name in ("all-gather", "all-reduce"))
    assert len(native_calls(program.as_text())) == 2 * (kernel == "native")
    np.testing.assert_allclose(out, jax.jit(dense)(QUERY, key, value), atol=0.03)


def test_a_cache_may_be_split_only_by_heads():
    mesh = jax.make_mesh((2,), ("model",))
    with pytest.raises(ValueError, match="device may split only the heads"):
        empty(NamedSharding(mesh, P("model")), pages=4)


@pytest.mark.parametrize("as_array", [list, np.int64, jnp.array])
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (([[4, 1], [0, 3]], [3, 9], [1, 1]), r"lengths\[1\] is 9, but .* holds 8 tokens"),
        (([[4, 1], [0, 5]], [3, 5], [1, 1]), r"page_table\[1, 1\] is 5, .* pages 0 to 4"),
        (([[4, -1], [0, 3]], [6, 1], [6, 1]), r"page_table\[0, 1\] is -1"),
        (([[-1, 1], [0, 3]], [4, 1]), r"page_table\[0, 0\] is -1"),
        (([[4, 1], [0, 3]], [7, 0], [1, 2]), r"lengths\[1\] is 0, .* must include the new"),
        (([[4, 1], [0, 3]], [7, 2], [7, 2]), "adds up to 9 new tokens, but only 8"),
    ],
)
def test_tokens_with_no_place_are_refused_where_the_values_can_be_seen(batch, message, as_array):
    cache, batch = empty(), [as_array(each) for each in batch]
    with pytest.raises(ValueError, match=message):
        pk.write_cache(cache, KEY, VALUE, *batch)
    with pytest.raises(ValueError, match=message):
        pk.paged_attention(QUERY, cache, *batch)
    with pytest.raises(ValueError, match=message):  # Constants of a traced function are seen too.
        jax.eval_shape(lambda cache: pk.write_cache(cache, KEY, VALUE, *batch), cache)


def test_entries_that_a_call_does_not_use_may_hold_anything():
    batch = [[-1, 1], [3, 99], [-1, -1]], [6, 4, 5], [1, 1, 0]
    cache = pk.write_cache(empty(), KEY, VALUE, *batch)
    np.testing.assert_array_equal(np.asarray(cache.keys)[[1, 3], [1, 3]], KEY[:2])
    assert np.isfinite(pk.paged_attention(QUERY, cache, *batch, local_window_size=1)).all()
    for window in (2, None):
        with pytest.raises(ValueError, match=r"page_table\[0, 0\] is -1"):
            jax.eval_shape(
                functools.partial(
                    pk.paged_attention, QUERY, cache, *batch, local_window_size=window
                )
            )


def test_a_64_bit_page_number_does_not_wrap_round():
    write = jax.jit(functools.partial(pk.write_cache, empty(), KEY, VALUE, np.int64([[2**32 + 1]])))
    assert not np.any(write(np.int32([1])).keys)


def attend(**changes):
    arguments = {"query": QUERY, "cache": empty(), "page_table": TABLE, "lengths": LENGTHS}
    return pk.paged_attention(**arguments | changes)


def write(key=KEY, value=VALUE):
    return pk.write_cache(empty(), key, value, TABLE, LENGTHS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: empty(pages=0), "pages must be a positive integer, got 0"),
        (lambda: empty(key_heads=2.0), "key_heads must be a positive integer"),
        (lambda: empty(pages=1 << 40), r"pages \* page_size must be below 2\*\*30"),
        (lambda: empty(format="int4"), "format must be None, 'int8' or 'fp8'; got 'int4'"),
        (lambda: empty(dtype="int8"), "dtype must be float32.*format='int8'"),
        (lambda: empty(dtype=None), "dtype must be float32"),
        (lambda: attend(cache=KEY), "cache must be a PagedCache"),
        (lambda: attend(cache=pk.PagedCache(KEY, VALUE)), "cache must have keys and values"),
        (lambda: attend(cache=pk.PagedCache(*[np.int8([KEY])] * 2)), "must have float32 scales"),
        (lambda: attend(query=QUERY[None]), r"query must be laid out as \(tokens, heads"),
        (lambda: attend(query=QUERY[..., :8]), "with cache's head_dim"),
        (lambda: attend(query=QUERY[:, :3]), "cache has 2 heads, which does not divide query's 3"),
        (lambda: attend(query=QUERY[:1]), "query has 1 rows for the 2 sequences"),
        (lambda: attend(page_table=TABLE[0]), "page_table must be laid out as"),
        (lambda: attend(page_table=TABLE * 1.0), "page_table must hold integers"),
        (lambda: attend(lengths=[1, 2, 3]), r"lengths must have shape \(2,\)"),
        (lambda: attend(query_lengths=[0.5, 1]), "query_lengths must hold integers"),
        (lambda: attend(sinks=np.ones(2)), r"sinks must have shape \(4,\)"),
        (lambda: attend(logits_soft_cap=0), "logits_soft_cap must be a finite Python number above"),
        (lambda: write(key=QUERY), r"key must have shape \(8, 2, 16\)"),
        (lambda: write(value=VALUE[:3]), r"value must have shape \(8, 2, 8\)"),
        (lambda: write(key=np.int32(KEY)), "key must be float32"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
