"""Keras's own `fit`, `evaluate` and `predict`, as docs/accelerate.md accelerates them."""

import os

import numpy as np
import pytest
from layers.support import assert_close, normal
from rewrite.support import integers

import portakern as pk

os.environ["KERAS_BACKEND"] = "jax"
X, LABELS = normal(8, 32, 8), integers(3, 8)


def classifier(keras):
    layers, inputs = keras.layers, keras.Input(X.shape[1:])
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv1D(8, 3, padding="same")(inputs)))
    y = layers.LayerNormalization()(x)
    x += layers.MultiHeadAttention(2, 4, dropout=0.25, seed=1)(y, y)
    x += layers.Dense(8)(layers.Dense(16, activation="gelu")(x))
    return keras.Model(inputs, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))


def history(keras, model):
    for seed, weight in enumerate(model.trainable_variables):
        weight.assign(normal(*weight.shape, seed=seed) / 3)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1), loss)
    losses = model.fit(X, LABELS, batch_size=4, epochs=2, shuffle=False, verbose=0).history["loss"]
    return np.float32(losses), model.get_weights(), model.predict(X, verbose=0)


@pytest.mark.usefixtures("unoptimised")
def test_fit_trains_the_same_model_with_the_same_dropout(tmp_path):
    import keras

    plain, model = classifier(keras), classifier(keras)
    model.stateless_call = pk.accelerate(model.stateless_call)
    got, wanted = history(keras, model), history(keras, plain)
    assert_close(got, wanted, 1e-4)
    assert got[0][1] < got[0][0]

    groups = model.trainable_variables, model.non_trainable_variables
    variables = [[variable.value for variable in group] for group in groups]
    found = {
        f.op: f.reason for f in model.stateless_call.report(*variables, X, training=True).changed
    }
    assert found.keys() >= {"batch_norm", "dense_conv", "dense_layer", "layer_norm", "ungated_mlp"}
    assert found["dot_product_attention"].endswith("dropout")
    state = (
        *variables,
        *([v.value for v in g] for g in (model.optimizer.variables, model.metrics_variables)),
    )
    choices = pk.explain(model.train_step, state, (X, LABELS))
    assert {"dot_product_attention", "ungated_mlp"} <= {choice.op for choice in choices}

    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras").get_weights(), got[1], 0)
