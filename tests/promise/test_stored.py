"""What a release stored opens whole."""

import functools
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from promise.stored_convolutions import MODELS, X
from promise.stored_trees import TREES, values_of, weights_of

import portakern as pk
from portakern._quant.compact import CompactArray

pytestmark = pytest.mark.usefixtures("unoptimised")

# Orbax opens these with no help, because their names have never changed.
PLAIN = {"int4", "int8", "nnx_weights_int4", "nnx_layers_int4", "compact"}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).with_name("d9ab486.zip"), folder)
    return folder


def assert_whole(tree, stored, name):
    np.testing.assert_allclose(values_of(tree), np.load(stored / "values.npz")[name], atol=1e-6)


@pytest.mark.parametrize("name", TREES)
def test_an_orbax_tree_opens_and_can_be_saved_anew(name, stored, tmp_path):
    target = TREES[name](abstract=True)
    with ocp.StandardCheckpointer() as checkpointer:
        restore = functools.partial(checkpointer.restore, stored / name)
        if name in PLAIN:
            assert_whole(restore(target), stored, name)
        else:
            with pytest.raises(ValueError, match="codes_"):
                restore(target)
        tree = pk.restore_unlabelled(restore, target)
        assert jax.tree.structure(tree) == jax.tree.structure(target)
        checkpointer.save(tmp_path / "anew", tree)
        checkpointer.wait_until_finished()
        assert_whole(checkpointer.restore(tmp_path / "anew", target), stored, name)


@pytest.mark.parametrize("name", MODELS)
def test_a_tree_with_float_convolutions_opens_and_can_have_them_quantized(name, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("d9ab486_convolutions.zip"), tmp_path)
    (fn, make, format), folder = MODELS[name], tmp_path / name
    model = pk.quantize_weights(fn, nnx.eval_shape(make), X, format=format)
    target = nnx.state(model) if name == "nnx" else model
    with ocp.StandardCheckpointer() as checkpointer:
        restore = functools.partial(checkpointer.restore, folder)
        tree = pk.restore_unlabelled(restore, target, checkpointer.metadata(folder).item_metadata)
    assert len(weights_of(tree)) == 1 < len(weights_of(target))
    opened = nnx.merge(nnx.graphdef(model), tree) if name == "nnx" else tree
    wanted = np.load(tmp_path / "results.npz")[name]
    np.testing.assert_allclose(pk.accelerate(fn)(opened, X), wanted, atol=1e-5 * abs(wanted).max())

    anew = pk.quantize_weights(fn, opened, X, format=format)
    anew = nnx.state(anew) if name == "nnx" else anew
    assert jax.tree.structure(anew) == jax.tree.structure(target)


def test_pickled_weights_open(stored):
    weights = pickle.loads((stored / "weights.pickle").read_bytes())
    assert {"int4", "int6"} <= {w.format for w in weights["compact"] if type(w) is CompactArray}
    assert_whole(weights["compact"], stored, "compact")
    rotated = values_of(weights["rotated"])
    wanted = np.load(stored / "values.npz")["rotated"][:-8]  # less the bias
    np.testing.assert_allclose(rotated, wanted, atol=1e-6)


def test_a_version_2_model_opens():
    folder = Path(__file__).parent.parent / "models" / "saved" / "version_2"
    wanted, model = np.load(folder.with_suffix(".npz")), pk.models.load(folder, device="cpu")
    logits = jax.jit(lambda model: model(wanted["tokens"]))(model)
    assert np.linalg.norm(logits - wanted["logits"]) < 1e-4 * np.linalg.norm(wanted["logits"])
    assert pk.models.load_tokenizer(folder).encode_chat("hi")[0] == 256
