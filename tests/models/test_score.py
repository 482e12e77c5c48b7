"""`score`, and the loss of packed rows."""

import jax
import numpy as np
import pytest
from models.checkpoints import expected, loaded
from models.test_families import DECODERS, arguments_in, each

import portakern as pk

pytestmark = pytest.mark.usefixtures("unoptimised")


@each(DECODERS, ["gemma2", "whisper"])
def test_scores_are_the_log_softmax_of_transformers_logits(name):
    wanted = expected(name)
    every = jax.nn.log_softmax(wanted["logits"][:, :-1])
    own = np.take_along_axis(every, wanted["tokens"][:, 1:, None], 2)[..., 0]
    scores = pk.models.score(loaded(name), **arguments_in(wanted))
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, own, atol=1e-4)


@each([x for x in DECODERS if x != "whisper"], ["gpt2", "phi3-longrope", "qwen3_5_text"])
def test_padded_and_packed_texts_score_as_they_do_alone(name):
    model, (first, second) = loaded(name), expected(name)["tokens"][:2, :14]
    alone = np.asarray(pk.models.score(model, np.stack([first, second])))
    padded = np.full((2, 28), -7)
    padded[0, :14], padded[1, :9] = first, second[:9]
    scores = np.asarray(pk.models.score(model, padded, prompt_lengths=np.array([14, 9])))
    np.testing.assert_allclose(scores[0], np.pad(alone[0], (0, 14)), atol=1e-4)
    np.testing.assert_allclose(scores[1], np.pad(alone[1, :8], (0, 19)), atol=1e-4)

    # An id that comes again starts another text.
    row = np.concatenate([first, second[:9], first[:5]])[None]
    ids, mask = np.repeat([4, 0, 4], [14, 9, 5])[None], np.arange(28)[None] != 3
    loss = jax.jit(lambda model: model.loss(row, mask, ids))(model)
    counted = np.concatenate([np.delete(alone[0], 2), alone[1, :8], alone[0, :4]])
    assert loss == pytest.approx(-counted.mean(), rel=1e-4)


ROWS = np.ones((2, 4), int)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: pk.models.score(m, ROWS[0]), r"\[batch, length\]"),
        (lambda m: pk.models.score(m, ROWS * 0.5), "must be integers"),
        (lambda m: pk.models.score(m, ROWS * 10**6), "the model's vocabulary"),
        (lambda m: pk.models.score(m, ROWS, prompt_lengths=[1]), "must be 2 integers"),
        (lambda m: pk.models.score(m, ROWS, prompt_lengths=[1, 5]), "from 0 to 4"),
        (lambda m: m.loss(ROWS, segment_ids=ROWS[0]), "segment_ids must have tokens' shape"),
        (lambda m: m.loss(ROWS, segment_ids=ROWS * 0.5), "segment_ids must be integers"),
    ],
)
def test_a_bad_call_is_told_why(call, message):
    with pytest.raises(ValueError, match=message):
        call(loaded("llama"))
