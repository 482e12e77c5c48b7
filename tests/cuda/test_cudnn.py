"""cuDNN cannot run without a GPU, so each call is compared with the one that `jax.nn` makes."""

import functools
import re
from unittest import mock

import jax
import pytest
from cuda.calls import ints, of
from cuda.chips import A100, H100, HAS_MMA, HAS_MOSAIC, lowered_for
from jax._src.cudnn import fused_attention_stablehlo as binding
from jax.sharding import PartitionSpec

import portakern as pk

QUERY, KEY = of(2, 96, 8, 64), of(2, 160, 2, 64)
LONG = of(2, 2**14, 1, 64)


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


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "arrays",
    [
        {"query_seq_lengths": ints(2), "key_value_seq_lengths": ints(2)},
        {"mask": of(2, 1, 96, 160, dtype=bool)},
    ],
)
def test_masks_and_lengths_make_the_calls_that_jax_nn_makes(arrays, is_causal):
    def calls(attend, **more):
        def function(arrays, *inputs):
            call = functools.partial(attend, **arrays, **more, is_causal=is_causal)
            return with_gradients(call)(*inputs)

        with pk.assume_chips(cuda=A100):
            traced = jax.jit(function).trace(arrays, QUERY, KEY, KEY)
            return cudnn_calls(traced.lower(lowering_platforms=("cuda",)).as_text())

    got = calls(pk.dot_product_attention)
    want = calls(jax.nn.dot_product_attention, implementation="cudnn")
    assert len(got) == 2
    if "mask" in arrays and jax.__version_info__ < (0, 11):  # it also asks for the mask's gradient
        got[1], want[1] = (
            re.sub(r"result_layouts.*\} :| -> .*", "", str(c[1])) for c in (got, want)
        )
    assert got == want


def test_a_padding_mask_becomes_a_bias_for_all_the_heads():
    def attend(query, key, mask):
        return pk.dot_product_attention(query, key, key, mask=mask, is_causal=True)

    text = lowered_for(A100, attend, QUERY, KEY, of(2, 1, 1, 160, dtype=bool))
    ((target, rest),) = cudnn_calls(text)
    assert target == "__cudnn$fmhaScaleBiasSoftmax"
    assert "tensor<2x1x96x160xbf16>" in rest
    assert "CAUSAL" in rest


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
        ({"logits_soft_cap": 30.0}, "does not take logits_soft_cap"),
        ({"scale": -1.0}, "positive scale"),
        ({"sinks": of(8)}, "does not take sinks"),
        ({"query": of(2, 1, 8, 64)}, "more than one query"),
        ({"query": of(2, 9, 8, 264), "key": of(2, 9, 8, 264)}, "at most 256"),
        (
            {"query": LONG, "key": LONG, "mask": of(2, 1, 1, 2**14, dtype=bool)},
            "a bias of shape (2, 1, 16384, 16384)",
        ),
        ({"chip": "NVIDIA Graphics Device"}, "not known without the device"),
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


def test_it_leaves_to_mosaic_the_masks_that_it_needs_no_bias_for():
    packed = {"key": QUERY, "segment_ids": ints(2, 96)}
    assert (reason(**packed) is not None) == HAS_MMA
    assert (reason(chip=H100, **packed) is not None) == HAS_MOSAIC
    assert reason(chip=H100, **packed, mask=of(96, dtype=bool)) is None


@pytest.mark.parametrize(
    ("chip", "cudnn", "sizes", "expected"),
    [
        (A100, 9_08_00, (128, 128), (128, 128, True)),
        (A100, 9_08_00, (20, 7), (24, 24, True)),
        (A100, 9_09_00, (256, 256), None),
        (A100, 9_10_02, (256, 256), (256, 256, False)),
        (A100, 9_12_00, (192, 128), (192, 192, False)),
        (H100, 9_08_00, (256, 256), (256, 256, True)),
        (H100, 9_08_00, (192, 128), (192, 192, True)),
        (H100, 9_11_00, (192, 128), (192, 128, True)),
        ("NVIDIA B200", 9_08_00, (256, 256), None),
        ("NVIDIA B200", 9_09_00, (256, 256), (256, 256, False)),
        ("NVIDIA B200", 9_11_00, (192, 128), (192, 128, True)),
        ("NVIDIA B300", 9_10_02, (64, 64), None),
        ("NVIDIA GeForce RTX 5090", 9_12_00, (160, 160), (160, 160, False)),
    ],
)
def test_head_sizes_follow_the_chip_and_the_version(version, chip, cudnn, sizes, expected):
    version.return_value = cudnn
    key, value = (of(1, 64, 2, size) for size in sizes)
    (record,) = pk.explain(pk.dot_product_attention, key, key, value, platform="cuda", chip=chip)
    assert (tuple(record.settings.values()) if record.kernel == "cudnn" else None) == expected


def test_declines_an_old_or_missing_library(version):
    version.return_value = 8907
    assert reason() == "it needs cuDNN 9 or later, not 8907"
    version.return_value = 9_10_01
    assert "faulty" in reason()
    for error in (RuntimeError, SystemError):
        version.side_effect = error
        assert reason() == "cuDNN is not installed"
