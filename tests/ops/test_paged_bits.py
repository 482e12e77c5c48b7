"""On the native kernel, a query's result has the same bits however it is batched or paged."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.helpers import native_calls

import portakern as pk

LENGTH, ROWS, SEQUENCES, PLACES = 600, 640, 3, 2240


@functools.partial(jax.jit, static_argnames=("window", "cap"), donate_argnums=0)
def step(cache, query, key, value, sinks, *batch, window, cap):
    options = {"local_window_size": window, "logits_soft_cap": cap, "sinks": sinks}
    with pk.use("native"):
        cache = pk.write_cache(cache, key, value, *batch)
        return cache, pk.paged_attention(query, cache, *batch, return_residual=True, **options)


def served(tokens, cuts, stored, page_size, others, **options):
    """The sequence's results when it comes in chunks that end at `cuts`, beside `others` rows."""
    query, key, value, sinks = tokens
    rng = np.random.default_rng(len(cuts))
    kind = {"dtype": stored} if "float" in stored else {"dtype": "float32", "format": stored}
    pages, sizes = PLACES // page_size, key.shape[1:]
    cache = pk.PagedCache.empty(
        pages, page_size, *sizes, value_dim=value.shape[2], device="cpu", **kind
    )
    table = rng.permutation(pages)[: pages // SEQUENCES * SEQUENCES].reshape(SEQUENCES, -1)
    results = []
    for begin, end in zip([0, *cuts], cuts, strict=False):
        new = np.int32([others, end - begin, others > 0])
        lengths = np.int32([others + rng.integers(500), end, rng.integers(1, 700)])
        packed = [np.ones((ROWS, *array.shape[1:]), array.dtype) for array in tokens[:3]]
        own = slice(others, others + end - begin)
        for rows, array in zip(packed, (query, key, value), strict=True):
            rows[own] = array[begin:end]
        arguments = *packed, sinks, np.int32(table), lengths, new
        cache, found = step(cache, *arguments, **options)
        results.append([np.asarray(array)[own] for array in found])
    assert len(native_calls(step.lower(cache, *arguments, **options).as_text())) == 2
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


@pytest.mark.parametrize(
    ("stored", "heads", "sizes", "window", "cap", "dtype"),
    [
        ("bfloat16", (6, 2), (64, 64), None, None, "float32"),
        ("int8", (4, 4), (128, 64), 300, None, "float32"),
        ("int8", (6, 2), (80, 64), 300, 4.0, "bfloat16"),
        ("fp8", (8, 1), (80, 48), None, 2.0, "float32"),
        ("float16", (14, 2), (64, 128), 3, None, "float32"),
        ("float32", (30, 1), (13, 7), 270, 5.0, "float32"),
    ],
)
def test_chunks_pages_and_neighbours_change_no_bit(stored, heads, sizes, window, cap, dtype):
    rng = np.random.default_rng(0)
    shapes = [(heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1])]
    tokens = [rng.normal(size=(LENGTH, *shape)).astype(dtype) for shape in shapes]
    tokens[2][-1] = np.nan  # It must reach no earlier token of its chunk.
    tokens.append(rng.normal(size=heads[0]).astype(np.float32) if cap else None)
    serve = functools.partial(served, tokens, stored=stored, window=window, cap=cap)
    whole = serve([LENGTH], page_size=16, others=0)
    assert np.isfinite(whole[0][:-1]).all()
    singles = [1, 2, 33, 34, 255, 256, 257, 258, 511, 512, 513, 598, 599, LENGTH]
    uneven = [2, 5, 9, 16, 29, 250, 254, 259, 400, 570, 575, 583, LENGTH]
    for cuts, page_size, others in (singles, 16, 0), (singles, 7, 30), (uneven, 7, 1):
        for got, want in zip(serve(cuts, page_size=page_size, others=others), whole, strict=True):
            np.testing.assert_array_equal(got[:-1].view(np.uint8), want[:-1].view(np.uint8))


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_the_native_kernel_writes_the_portable_forms_codes(format):
    """Every bfloat16 up to the largest code occurs, and so does every tie."""
    largest = 127 if format == "int8" else 448
    levels = np.arange(1 << 16, dtype=np.uint16).view(jnp.bfloat16).astype(np.float32)
    levels = np.resize(levels[np.abs(levels) <= largest], (40, 1, 1024))
    levels[..., 0] = largest
    cache = pk.PagedCache.empty(1, 40, 1, 1024, device="cpu", dtype="float32", format=format)
    ours, portable = (
        pk.write_cache(cache, levels, levels / 8, [[0]], [40], [40], implementation=kernel)
        for kernel in ("native", "xla")
    )
    for got, want in zip(jax.tree.leaves(ours), jax.tree.leaves(portable), strict=True):
        np.testing.assert_array_equal(got, want)
