"""On a CPU, `load` keeps the K types' two levels of scale apart, and nothing else can tell."""

import contextlib
import copy
import dataclasses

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
from portakern._quant.compact import CompactArray
from portakern.models import _layout

K_TYPES = ("Q4_K", "Q5_K", "Q6_K")
MODEL = FOLDER / "qwen3.gguf"  # a Q4_K_M


def compact(kind):
    with contextlib.ExitStack() as files:
        weight = Tensor(open_container(FOLDER / "types.gguf", files).tensors[kind]).read()
    assert isinstance(weight, CompactArray)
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
    assert {(type(w), w.scales.dtype.name, w.offsets.dtype.name) for w in seen} == {
        (pk.QuantizedArray, "float32", "float32")
    }
    assert relative_error(y, x @ plain("Q4_K").dequantize()) < 1e-5


def test_a_mesh_and_a_saved_model_get_the_same_values_with_float_scales(tmp_path):
    model = pk.models.load(MODEL, device="cpu")
    pk.models.save(model, tmp_path / "saved")
    mesh = jax.sharding.Mesh(jax.devices(), ("model",))
    for source, device in ((tmp_path / "saved", "cpu"), (MODEL, mesh)):
        other = pk.models.load(source, device=device)
        for ours, theirs in zip(weights_of(model), weights_of(other), strict=True):
            assert type(theirs) is pk.QuantizedArray
            np.testing.assert_array_equal(ours.dequantize(), jax.device_get(theirs).dequantize())


def test_an_accelerator_gets_float_scales(monkeypatch):
    monkeypatch.setattr(_layout, "platform_of", lambda device: "cuda")
    assert {type(w) for w in weights_of(pk.models.load(MODEL, device="cpu"))} == {pk.QuantizedArray}


@pytest.mark.parametrize("kind", K_TYPES)
def test_its_scales_and_offsets_read_as_floats(kind):
    ours, wanted = compact(kind), plain(kind)
    assert ours.scales.dtype == np.float32
    np.testing.assert_array_equal(ours.scales, wanted.scales)
    np.testing.assert_array_equal(ours.offsets, wanted.offsets)


@pytest.mark.parametrize("kind", K_TYPES)
def test_other_scales_make_a_new_weight(kind):
    w = compact(kind)
    with pytest.raises((TypeError, ValueError), match="scales"):
        dataclasses.replace(w, scales=2 * w.scales)
    ours = pk.QuantizedArray(
        w.codes, 2 * w.scales, w.format, w.group_size, w.padding, offsets=w.offsets
    )
    wanted = dataclasses.replace(plain(kind), scales=2 * w.scales)
    np.testing.assert_array_equal(ours.dequantize(), wanted.dequantize())
    assert type(copy.deepcopy(compact(kind))) is CompactArray


@pytest.mark.parametrize("shards", [2, 4])
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_its_rows_can_be_sharded_inside_a_unit_too(shards, axis_type):
    mesh = jax.make_mesh((shards,), ("k",), (jax.sharding.AxisType[axis_type],))
    w, x = compact("Q4_K"), inputs(3, 512)
    placed = jax.device_put(w, w.leaf_shardings(jax.NamedSharding(mesh, jax.P("k"))))
    assert placed.codes.addressable_shards[0].data.size == w.codes.size // shards
    assert relative_error(jax.jit(pk.matmul)(x, placed), x @ w.dequantize()) < 1e-5


def test_shard_map_is_refused_a_part_of_a_unit():
    w, specs = compact("Q4_K"), (jax.P(None, "k"), jax.P("k"))
    mesh = jax.sharding.Mesh(jax.devices(), ("k",))
    in_specs = (
        specs[0],
        jax.tree.map(lambda s: s.spec, w.leaf_shardings(jax.NamedSharding(mesh, specs[1]))),
    )
    with pytest.raises(ValueError, match="load the model onto the mesh"):
        jax.shard_map(pk.matmul, mesh=mesh, in_specs=in_specs, out_specs=specs[1])(
            inputs(3, 512), w
        )
