"""cuDNN cannot run without a GPU, so each call is compared with the one that `jax.nn` makes."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from cuda.calls import ints, of
from cuda.chips import A100, H100, lowered_for
from jax._src.cudnn import fused_attention_stablehlo as binding
from jax.sharding import PartitionSpec

import portakern as pk

QUERY, KEY = of(2, 96, 8, 64), of(2, 160, 2, 64)


@pytest.fixture(autouse=True)
def version():
    with mock.patch.object(binding, "check_cudnn_version", return_value=9_12_00) as found:
        yield found


def with_gradients(attend):
    def function(*arrays):
        out, pullback = jax.vjp(attend, *arrays)
        return out, pullback(out)

    return function


def cudnn_calls(text):
    """Each call's target, settings, layouts and types."""
    return re.findall(r'custom_call @"?(__cudnn[\w$]+)"?\([^)]*\) (.*)', text)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"is_causal": True, "scale": 0.3}, {}),
        ({"is_causal": True, "local_window_size": (40, 7)}, {}),
        ({"local_window_size": (40, 0)}, {"is_causal": True}),
        ({"is_causal": True, "local_window_size": 10**6}, {"local_window_size": 159}),
    ],
)
@pytest.mark.parametrize(("transform", "count"), [(lambda f: f, 1), (with_gradients, 2)])
def test_makes_the_calls_that_jax_nn_makes(ours, theirs, transform, count):
    attend = functools.partial(pk.dot_product_attention, **ours)
    peer = functools.partial(jax.nn.dot_product_attention, **ours | theirs, implementation="cudnn")
    got = cudnn_calls(lowered_for(A100, transform(attend), QUERY, KEY, KEY))
    want = jax.jit(transform(peer)).trace(QUERY, KEY, KEY).lower(lowering_platforms=("cuda",))
    assert len(got) == count
    assert got == cudnn_calls(want.as_text())


def test_the_residual_stays_in_float32():
    attend = functools.partial(pk.dot_product_attention, return_residual=True)
    text = lowered_for(H100, attend, QUERY, KEY, KEY)
    assert len(cudnn_calls(text)) == 1
    assert "(tensor<2x8x96xf32>) -> tensor<2x96x8xf32>" in text
    assert "stablehlo.convert" not in text


def test_each_shard_makes_its_own_call():
    chip = jax.sharding.AbstractDevice(A100, num_cores=None, platform="cuda")
    kinds = (jax.sharding.AxisType.Explicit,)
    mesh = jax.sharding.AbstractMesh((2,), ("x",), kinds, abstract_device=chip)
    sharding = jax.NamedSharding(mesh, PartitionSpec("x"))
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in (QUERY, KEY, KEY)]
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(with_gradients(pk.dot_product_attention)).trace(*types)
        calls = cudnn_calls(traced.lower(lowering_platforms=("cuda",)).as_text())
    assert len(calls) == 2
    assert all("tensor<1x96x8x64xbf16>" in rest for _, rest in calls)


def reason(query=QUERY, key=KEY, chip=A100, **options):
    arrays = {k: v for k, v in options.items() if isinstance(v, jax.ShapeDtypeStruct)}

    def attend(query, key, arrays):
        return pk.dot_product_attention(query, key, key, **options | arrays)

    (record,) = pk.explain(attend, query, key, arrays, platform="cuda", chip=chip)
    return record.rejected.get("cudnn")


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"bias": of(96, 160)}, "does not take bias"),
        ({"mask": of(96, 160, dtype=jnp.bool)}, "does not take mask"),
        ({"key_value_seq_lengths": ints(2)}, "does not take key_value_seq_lengths"),
        ({"query_offset": 64, "is_causal": True}, "does not take query_offset"),
        ({"logits_soft_cap": 30.0}, "does not take logits_soft_cap"),
        ({"scale": -1.0}, "positive scale"),
        ({"local_window_size": 5}, "end at the query"),
        ({"is_causal": True, "key": of(2, 50, 2, 64)}, "no more queries than keys"),
        ({"query": of(2, 1, 8, 64)}, "more than one query"),
        ({"query": of(2, 9, 8, 20), "key": of(2, 9, 8, 20)}, "multiple of 8"),
        ({"query": of(2, 9, 8, 256), "key": of(2, 9, 8, 256)}, "up to 128"),
        ({"chip": "Tesla V100-SXM2-16GB"}, "Ampere or later"),
        ({"chip": "Tesla T4"}, "Ampere or later"),
        ({"chip": "Quadro RTX 5000"}, "Ampere or later"),
        ({"chip": "NVIDIA GeForce RTX 2080 Ti"}, "Ampere or later"),
    ],
)
def test_declines(arguments, why):
    assert why in reason(**arguments)


@pytest.mark.parametrize(
    "chip", [A100, H100, "NVIDIA L4", "NVIDIA A10G", "NVIDIA B200", "NVIDIA GeForce RTX 4090"]
)
def test_is_chosen_from_ampere_on(chip):
    assert reason(chip=chip, is_causal=True) is None


def test_declines_an_old_or_missing_library(version):
    version.return_value = 8907
    assert reason() == "it needs cuDNN 9 or later, not 8907"
    for error in (RuntimeError, SystemError):
        version.side_effect = error
        assert reason() == "cuDNN is not installed"
