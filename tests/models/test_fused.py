"""A decoding step fuses its layers where that changes nothing, and only there."""

import operator
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx
from models import steps
from models.checkpoints import expected, loaded

import portakern as pk
from portakern._dispatch import registry

FUSED = ["qkv_projection", "rope_write", "residual_matmul", "residual_gated_mlp"]
UNFUSED = mock.patch.object(registry, "is_customised", return_value=True)


def ops_of(model):
    return [op for op, _ in steps.kernels(model)]


def test_a_quantized_layer_is_five_ops():
    model = loaded("qwen3", quantize="int4")
    layer = [(op, "native" if op == "qkv_projection" else "xla") for op in FUSED]
    layer.insert(2, ("paged_attention", "native"))
    assert steps.kernels(model)[:-2] == layer * len(model.layers)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"input_format": "int8"}),
        pytest.param("gemma3_text", {}, marks=pytest.mark.thorough),
        pytest.param("qwen3", {}, marks=pytest.mark.thorough),
        pytest.param("mixtral", {"input_format": "fp8"}, marks=pytest.mark.thorough),
    ],
)
def test_fusing_changes_no_logit(family, options):
    model = loaded(family, quantize="int4", dtype="float32", **options)
    assert "qkv_projection" in ops_of(model)
    with UNFUSED:
        assert not set(FUSED) & set(ops_of(model))
        want = steps.two_steps(model)
    np.testing.assert_array_equal(steps.two_steps(model), want)


@pytest.mark.parametrize(
    ("family", "ops"),
    [
        ("gemma3_text", FUSED[:2]),
        ("granite", FUSED[:2]),
        ("qwen3_next", FUSED[:3]),
        ("phi3", ["qkv_projection", *FUSED[2:]]),
    ],
)
def test_a_family_with_blocks_of_its_own_fuses_too(family, ops):
    assert set(ops) <= set(ops_of(loaded(family, quantize="int4")))


def test_a_call_with_no_cache_is_not_fused():
    records = pk.explain(loaded("qwen3", quantize="int4"), expected("qwen3")["tokens"])
    assert not set(FUSED) & {record.op for record in records}


class Doubled(pk.nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    ("path", "change", "op"),
    [
        ("attention.key", {"__class__": Doubled}, "qkv_projection"),
        ("attention.value", {"input_format": "int8"}, "qkv_projection"),
        ("attention.out", {"precision": "highest"}, "residual_matmul"),
        ("mlp.up", {"__class__": Doubled}, "residual_gated_mlp"),
        ("mlp_norm", {"dtype": "float16"}, "residual_gated_mlp"),
    ],
)
def test_a_layer_with_ways_of_its_own_is_called(path, change, op):
    model = nnx.clone(loaded("qwen3", quantize="int4"))
    layer = operator.attrgetter(path)(model.layers[0])
    for name, value in change.items():
        object.__setattr__(layer, name, value)
    assert ops_of(model).count(op) == len(model.layers) - 1


def test_a_norm_of_another_size_is_refused():
    model = nnx.clone(loaded("qwen3", quantize="int4"))
    model.layers[0].attention_norm.scale.set_value(jax.numpy.ones(3))
    with pytest.raises(ValueError, match=r"norm_scale must have shape \(\d+,\), got \(3,\)"):
        ops_of(model)


def test_a_users_kernel_or_preference_is_not_passed_over():
    model = loaded("qwen3", quantize="int4")
    own = pk.Kernel("gated_mlp", name="own", forward=lambda x, *weights: x, priority=1)
    with mock.patch.object(registry, "_registered", [("cpu", own)]):
        assert steps.kernels(model).count(("gated_mlp", "own")) == len(model.layers)
    with pk.use("mosaic_gpu"):
        assert not set(FUSED) & set(ops_of(model))
