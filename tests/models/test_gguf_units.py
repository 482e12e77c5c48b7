"""On a CPU, `load` keeps the K types' two levels of scale apart, and nothing else can tell."""

import contextlib

import gguf
import jax
import numpy as np
import pytest
from dispatch.helpers import restoring_registry
from models.checkpoints import relative_error
from models.gguf_files import FOLDER, reader, stored

import portakern as pk
from portakern._checkpoints.gguf.blocks import Tensor
from portakern._checkpoints.gguf.container import open_container

K_TYPES = ("Q4_K", "Q5_K", "Q6_K")
MODEL = FOLDER / "qwen3.gguf"  # a Q4_K_M


def compact(kind):
    with contextlib.ExitStack() as files:
        weight = Tensor(open_container(FOLDER / "types.gguf", files).tensors[kind]).read()
    assert weight.scale_units is not None
    return jax.device_put(weight)


def plain(kind):
    return pk.models.load_gguf_weight(FOLDER / "types.gguf", kind, device="cpu")


def weights_of(model):
    leaves = jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, pk.QuantizedArray))
    return [leaf for leaf in leaves if isinstance(leaf, pk.QuantizedArray)]


def inputs(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def test_a_model_takes_little_more_than_its_file():
    in_file = sum(int(tensor.n_bytes) for tensor in reader("qwen3").tensors)
    model = pk.models.load(MODEL, device="cpu")
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(model)) <= 1.04 * in_file


@pytest.mark.parametrize("kind", K_TYPES)
@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_products_and_their_gradients_have_the_writers_values(kind, implementation):
    values = gguf.dequantize(*stored("types")[kind]).astype(np.float64)

    @jax.jit
    def both(x, w):
        y, back = jax.vjp(lambda x: pk.matmul(x, w, implementation=implementation), x)
        return y, back(y)[0]

    for x in (inputs(1, 512), inputs(9, 512)):
        y, gradient = both(x, compact(kind))
        assert relative_error(y, x @ values.T) < 1e-5
        assert relative_error(gradient, x @ values.T @ values) < 1e-5


@pytest.mark.parametrize("kind", K_TYPES)
def test_the_compact_form_changes_no_bit(kind):
    @jax.jit
    def results(x, w):
        experts = jax.tree.map(lambda leaf: jax.numpy.stack([leaf[::-1], leaf]), w)
        return (
            w.dequantize(),
            pk.matmul(x, w, input_format="int8", implementation="native"),
            pk.ragged_dot(x, experts, np.int32([2, 3]), implementation="native"),
            pk.linear_cross_entropy(x, w, np.arange(5), implementation="native"),
        )

    x = inputs(5, 512)
    for ours, wanted in zip(results(x, compact(kind)), results(x, plain(kind)), strict=True):
        np.testing.assert_array_equal(ours, wanted)


def test_anyone_elses_kernel_gets_float_scales():
    seen = []

    def forward(x, w):
        seen.append(w)
        return x @ w.dequantize()

    def supports(call):
        seen.append(call.arrays[1])

    x = inputs(2, 512)
    with restoring_registry():
        pk.register("matmul", platform="cpu", name="mine", forward=forward, supports=supports)
        y = pk.matmul(x, compact("Q4_K"), implementation="mine")
    assert {(w.scales.dtype.name, w.offsets.dtype.name, w.scale_units) for w in seen} == {
        ("float32", "float32", None)
    }
    assert relative_error(y, x @ plain("Q4_K").dequantize()) < 1e-5


def test_a_mesh_and_a_saved_model_get_the_same_values_with_float_scales(tmp_path):
    model = pk.models.load(MODEL, device="cpu")
    pk.models.save(model, tmp_path / "saved")
    mesh = jax.sharding.Mesh(jax.devices(), ("model",))
    for source, device in ((tmp_path / "saved", "cpu"), (MODEL, mesh)):
        other = pk.models.load(source, device=device)
        for ours, theirs in zip(weights_of(model), weights_of(other), strict=True):
            assert theirs.scale_units is None
            np.testing.assert_array_equal(ours.dequantize(), jax.device_get(theirs).dequantize())


def test_a_shard_keeps_the_rows_that_share_a_unit():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("k",)), jax.P("k"))
    with pytest.raises(ValueError, match="a multiple of 256 rows"):
        compact("Q4_K").leaf_shardings(sharding)
