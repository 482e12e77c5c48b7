"""Which mods the attention kernels take, that they lower, and how their blocks are found."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from every_operation import every_operation
from tpu import calls
from tpu.calls import WITH_MODS, kernels_in, of, with_mods
from tpu.test_lowering import explain, lowered_text

import portakern as pk
from portakern._backends.blockwise import block_mask, elementwise, mods
from portakern._backends.tpu.pallas.mods_by_head import ModsByHead, Place, Skips
from portakern._backends.tpu.problem import Blocks, Problem
from portakern._backends.tpu.reads import reads_of
from portakern._ops.attention import _positions, variants
from portakern._ops.attention.mods import placed, traced

SMALL = calls.attention((1, 128, 128, 1, 1, 8))


def mod_of(queries, keys, score_mod=None, mask_mod=None):
    arrays = {"query": jnp.zeros((1, queries, 2, 1)), "key": jnp.zeros((1, keys, 2, 1))}
    (mod,) = placed(traced(arrays, score_mod, mask_mod), lambda: _positions(arrays)).values()
    return mod


@pytest.mark.thorough
@pytest.mark.parametrize("name", WITH_MODS)
def test_a_call_with_mods_lowers(name):
    assert kernels_in(lowered_text(WITH_MODS[name])) == WITH_MODS[name].kernels


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["buckets_in_documents", "alibi_decoding", "alibi_paged"])
def test_a_call_with_mods_lowers_in_64_bit_mode(name):
    with jax.enable_x64():
        assert kernels_in(lowered_text(WITH_MODS[name])) == WITH_MODS[name].kernels


def test_every_operation_lowers_with_its_derivative():
    example = with_mods(SMALL, score_mod=every_operation)
    assert kernels_in(lowered_text(example)) == example.kernels


@pytest.mark.thorough
def test_every_operation_gives_on_a_block_what_it_does_on_scalars():
    scores = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
    q, k = np.indices(scores.shape, np.int32)
    mod = mod_of(*scores.shape, every_operation)
    reads = [operand[0, 0] for _, operand in reads_of(mod)]
    jaxpr = mods.with_slopes(mod.function, ())
    got = elementwise.evaluate(jaxpr, [scores, *reads], scores.shape)
    scalar = jax.value_and_grad(lambda score, q, k: every_operation(score, 0, 0, q, k))
    np.testing.assert_allclose(got, jax.vmap(jax.vmap(scalar))(scores, q, k), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("score_mod", "reason"),
    [
        (variants.offsets_in_an_image(1), "score_mod cannot index an array"),
        (lambda s, b, h, q, k: jnp.arctan(s), "score_mod cannot use atan"),
        (lambda s, b, h, q, k: jax.lax.rem(s, 2.0), "cannot use rem of float32"),
        (lambda s, b, h, q, k: s.astype(jnp.float16), "convert_element_type to float16"),
        (lambda s, b, h, q, k: (s * jnp.arange(3.0)).max(), "cannot read a vector"),
        (lambda s, b, h, q, k: jnp.stack([s, -s]).max(), "of vectors"),
    ],
)
def test_what_mosaic_lacks_is_declined_by_name(score_mod, reason):
    record = explain(with_mods(SMALL, score_mod=score_mod))[0]
    assert record.kernel == "xla"
    assert reason in record.rejected["mosaic_tpu"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_accelerated_code_keeps_its_scores_and_dropout_inside_the_kernels(dtype):
    @pk.accelerate
    def plain(x, seed):
        logits = jnp.einsum("btnh,bsnh->bnts", x, x) / 8
        weights = jax.nn.softmax(jnp.where(np.tri(512, dtype=bool), jnp.sin(logits), -jnp.inf))
        kept = jax.random.bernoulli(jax.random.wrap_key_data(seed), 0.9, weights.shape)
        return jnp.einsum("bnts,bsnh->btnh", jnp.where(kept, weights / 0.9, 0), x)

    arrays = {"x": of(dtype, 1, 512, 2, 64), "seed": of("uint32", 2)}
    text = lowered_text(calls.Example(plain, arrays, ("x",), set()))
    assert kernels_in(text) == SMALL.kernels | {"attention_sums"}


def test_a_mask_with_too_many_blocks_is_declined():
    example = calls.attention((1, 1 << 18, 1 << 18, 32, 8, 128))
    record = explain(with_mods(example, mask_mod=variants.GLOBAL_AND_LOCAL))[0]
    assert "scalar memory" in record.rejected["mosaic_tpu"]


@pytest.mark.thorough
@pytest.mark.parametrize("step_logits", [1, 64, 1 << 24])
def test_the_blocks_that_a_mask_hides_or_shows_whole_are_found(step_logits, monkeypatch):
    def mask_mod(b, h, q, k):
        return (k < 3) | (abs(q - k) <= 9 * h)

    monkeypatch.setattr(block_mask, "_STEP_LOGITS", step_logits)
    got = jax.jit(lambda: block_mask.states(mod_of(14, 19, None, mask_mod), (14, 19), (4, 4)))()
    seen = mask_mod(*np.indices((1, 2, 14, 19)))
    for b, h, i, j in np.ndindex(1, 2, 4, 5):
        block = seen[b, h, 4 * i : 4 * i + 4, 4 * j : 4 * j + 4]
        assert got[b, h, i, j] == int(block.any()) + int(block.all())


@pytest.mark.thorough
def test_a_kernel_reads_back_the_states_of_more_blocks_than_a_word_holds():
    mask = mod_of(4, 80, None, lambda b, h, q, k: (k + q + 7 * h) % 20 < 9)
    arrays = dict.fromkeys(Problem.__annotations__) | {"mask_mod": mask}
    arrays |= {"query": np.zeros((1, 4, 2, 1)), "key": np.zeros((1, 80, 2, 1))}
    skips = Skips(ModsByHead(Problem(**arrays), Blocks(rows=2, keys=2, span=6)), offset=0)
    head, rows, keys = np.indices((2, 2, 40), np.int32)
    got = jax.jit(lambda: skips.state(skips.table(), Place(0, head, rows), keys))()
    h, q, k = np.indices((2, 4, 80))
    seen = ((k + q + 7 * h) % 20 < 9).reshape(2, 2, 2, 40, 2)
    np.testing.assert_array_equal(got, seen.any((2, 4)).astype(int) + seen.all((2, 4)))


def test_only_blocks_that_are_shown_are_fetched():
    shown = np.array([[0, 1, 0, 0, 1, 0], [0] * 6], bool)
    assert jax.jit(block_mask.next_shown)(shown).tolist() == [[1, 1, 4, 4, 4, 4], [0] * 6]


@pytest.mark.thorough
def test_no_array_holds_all_the_logits():
    example = with_mods(
        calls.attention((1, 1 << 16, 1 << 16, 1, 1, 8)),
        score_mod=variants.buckets(1),
        mask_mod=variants.documents(1, 1 << 16),
    )
    text = lowered_text(example)
    assert kernels_in(text) == example.kernels
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
    assert max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes) < 1 << 26
