"""Padding, and tokens outside the vocabulary."""

import jax
import numpy as np
import pytest
from models.checkpoints import expected, loaded
from models.test_families import each

import portakern as pk

pytestmark = pytest.mark.usefixtures("unoptimised")
loss_of = jax.jit(lambda model, tokens, **options: model.loss(tokens, **options))


def padded(tokens, is_real, fill):
    rows = np.full(is_real.shape, fill)
    rows[is_real] = tokens.ravel()
    return rows


# One row is padded on the left, and one in the middle and on the right.
IS_REAL = np.array([[0] * 5 + [1] * 20, [1] * 7 + [0] * 3 + [1] * 13 + [0] * 2], bool)


@each(["gpt2", "qwen3_next", "phi3-longrope", "deepseek_v3"], ["gpt2"])
def test_the_loss_with_an_attention_mask_is_that_of_the_rows_without_padding(name):
    tokens = padded(expected(name)["tokens"], IS_REAL, -100)
    loss = loss_of(loaded(name), tokens, attention_mask=IS_REAL.astype(int))
    assert loss == pytest.approx(expected(name)["loss"], rel=1e-5)


def test_an_attention_mask_goes_with_a_mask_and_segments():
    model, tokens = loaded("gpt2"), expected("gpt2")["tokens"]
    mask, ids = tokens % 3 > 0, np.tile(np.arange(20) // 8, (2, 1))
    got = loss_of(
        model,
        padded(tokens, IS_REAL, 7),
        mask=padded(mask, IS_REAL, 1),
        segment_ids=padded(ids, IS_REAL, 2),
        attention_mask=IS_REAL,
    )
    assert got == pytest.approx(float(loss_of(model, tokens, mask=mask, segment_ids=ids)), rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}], ids=["floats", "quantized"])
def test_a_traced_token_outside_the_vocabulary_gives_nan_unless_it_is_masked(options):
    model, tokens = loaded("gpt2", **options), expected("gpt2")["tokens"][:1, :6]

    @jax.jit
    def results(model, tokens, length):
        scores = pk.models.score(model, tokens, prompt_lengths=length[None])
        loss = model.loss(tokens, np.arange(6)[None] < length)
        return model(tokens)[0, -1, 0], scores.sum(), loss

    clean = results(model, tokens, np.int32(5))[1:]
    for token in -1, -100, 67:
        odd = np.where(np.arange(6) == 5, token, tokens)
        assert np.isnan(results(model, odd, np.int32(6))).all()
        np.testing.assert_allclose(results(model, odd, np.int32(5))[1:], clean, rtol=1e-6)


def test_a_token_that_can_be_seen_is_refused_unless_it_is_masked():
    model, tokens = loaded("gpt2"), np.array([[5, 6, -100]])
    with pytest.raises(ValueError, match=r"from 0 to 66.*got -100"):
        model.loss(tokens, np.ones((1, 3)))
    assert np.isfinite(jax.jit(lambda model: model.loss(tokens, tokens >= 0))(model))


def test_an_encoders_padding_may_hold_anything():
    model, wanted = loaded("roberta-words"), expected("roberta-words")
    run = jax.jit(lambda model, *arguments: model(*arguments))
    tokens, mask, types = (wanted[name] for name in ("tokens", "mask", "token_type_ids"))
    for fill in 0, -1:
        got = run(model, np.where(mask, tokens, fill), mask, np.where(mask, types, fill))
        np.testing.assert_allclose(got[mask != 0], wanted["logits"][mask != 0], atol=1e-4)
    assert np.isnan(run(model, -tokens, mask, types)).all()
    assert np.isnan(run(model, tokens, mask, types * 0 - 1)).all()
