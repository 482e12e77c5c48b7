"""A damaged or unsupported quantized checkpoint gives an error that names the fault."""

import copy
import functools
import operator

import jax
import numpy as np
import pytest
from models.checkpoints import (
    IMPORTED,
    ODD_VALUES,
    QUANTIZED,
    config_of,
    copy_of,
    edit_json,
    edit_tensors,
    loaded,
    read_tensors,
)
from safetensors.numpy import save_file

import portakern as pk

pytestmark = pytest.mark.same_on_every_jax

DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "hqq"}, "quant_method must be one of gptq, .*'hqq'"),
        ("awq", {"version": "gemv"}, "version must be one of gemm.*'gemv'"),
        ("awq", {"bits": 8}, "bits must be one of 4; got 8"),
        ("awq", {"group_size": 16}, r"scales has shape \(3, 64\).*imply \(6, 64\)"),
        ("gptq_4bit", {"checkpoint_format": "gptq_v3"}, "checkpoint_format .*'gptq_v3'"),
        ("gptq_4bit", {"is_marlin_format": True}, "is_marlin_format is not supported"),
        ("gptq_4bit", {"bits": 8}, "qweight has shape"),
        ("gptq_4bit", {"group_size": 0}, "group_size must be"),
        ("fp8_block", {"weight_block_size": [128, 128]}, "weight_scale_inv has shape"),
        ("fp8_block", {"weight_block_size": [16]}, "two positive whole numbers"),
        ("ct_int8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct_int8", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("ct_int8", {"config_groups": {}}, "fits no scheme"),
        ("modelopt_fp8", {"quant_algo": "W4A8_AWQ"}, "quant_algo .*'W4A8_AWQ'"),
    ],
)
def test_a_bad_setting_is_named(name, changes, message, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_json(folder / "config.json", quantization_config=config_of(name) | changes)
    with pytest.raises(ValueError, match=f"{folder.name}.*{message}"):
        pk.models.load(folder, device="cpu")


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("awq", "qzeros", None, ""),
        ("gptq_act_order", "g_idx", None, ""),
        ("gptq_4bit", "qweight", None, ""),
        ("ct_int4_zero_points", "weight_zero_point", None, ""),
        ("ct_nvfp4", "weight_global_scale", None, ""),
        ("fp8_block", "weight_scale_inv", lambda x: x[1:], " has shape"),
        ("awq", "scales", lambda x: x.T.copy(), " has shape"),
        ("awq", "qweight", lambda x: x.astype(np.int64), " is I64"),
        ("awq", "scales", lambda x: np.full_like(x, np.inf), " holds NaN or infinity"),
        ("fp8_block", "weight", lambda x: np.full_like(x, np.nan), " holds NaN"),
        ("modelopt_nvfp4", "weight_scale", lambda x: np.full_like(x, np.nan), " holds NaN"),
        ("ct_mxfp4", "weight_scale", lambda x: np.full_like(x, 255), " holds NaN"),
        ("ct_nvfp4", "weight_global_scale", np.zeros_like, " is zero"),
        ("gptq_act_order", "g_idx", lambda x: x + 1, " must put 32 inputs in each"),
        ("gptq_act_order", "g_idx", np.zeros_like, " must put 32 inputs in each"),
    ],
)
def test_a_bad_tensor_is_named(name, part, change, message, tmp_path):
    def edit(tensors):
        old = tensors.pop(f"{DOWN}.{part}")
        if change is not None:
            tensors[f"{DOWN}.{part}"] = change(old)

    edit_tensors(folder := copy_of(name, tmp_path), edit)
    with pytest.raises(ValueError, match=f"model.safetensors.* tensor {DOWN}.{part}{message}"):
        pk.models.load(folder, device="cpu")


def test_a_stated_shape_is_checked_before_it_is_allocated(tmp_path):
    folder = copy_of("ct_int4_zero_points", tmp_path)
    edit_tensors(folder, lambda tensors: tensors[f"{DOWN}.weight_shape"].fill(2**40))
    with pytest.raises(ValueError, match=f"{DOWN}.weight_packed has shape"):
        pk.models.load(folder, device="cpu")


def test_quantized_tensors_need_a_quantization_config(tmp_path):
    edit_json(copy_of("awq", tmp_path) / "config.json", quantization_config=None)
    with pytest.raises(ValueError, match=r"qweight is quantized, but .* no quantization_config"):
        pk.models.load(next(tmp_path.iterdir()), device="cpu")


def test_nothing_is_quantized_twice():
    with pytest.raises(ValueError, match="already quantized, as int4"):
        pk.models.load(QUANTIZED / "awq", device="cpu", quantize="int8")


def refuses_or_loads_the_same(folder, name):
    """Whether the folder is refused. Any other exception, or another model, fails the test."""
    try:
        model = pk.models.load(folder, device="cpu")
    except ValueError as error:
        message = str(error)
    else:
        jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, (model, loaded(name))))
        return False
    assert folder.name in message
    assert "\n" not in message
    return True


@pytest.mark.parametrize("name", IMPORTED)
def test_a_cut_file_or_a_damaged_header(name, tmp_path):
    path = copy_of(name, tmp_path) / "model.safetensors"
    data, random = path.read_bytes(), np.random.default_rng(0)
    damaged = [data[:size] for size in random.integers(0, len(data), 3)]
    for at in random.integers(0, 8 + int.from_bytes(data[:8], "little"), 20):
        damaged.append(data[:at] + bytes([random.integers(32, 127)]) + data[at + 1 :])
    refused = 0
    for version in damaged:
        path.write_bytes(version)
        refused += refuses_or_loads_the_same(path.parent, name)
    assert refused > 15


_CHANGES = (
    lambda x: x.reshape(-1),
    lambda x: x[None],
    lambda x: x[..., None],
    lambda x: np.atleast_1d(x)[:0],
    lambda x: np.atleast_1d(x)[1:],
    lambda x: np.atleast_1d(x)[..., :-1],
    lambda x: np.atleast_1d(x).reshape(-1)[0],
    lambda x: np.concatenate([np.atleast_1d(x)] * 2),
    lambda x: np.zeros(x.shape, np.int16),
    lambda x: np.zeros(x.shape, bool),
)


@pytest.mark.parametrize("name", IMPORTED)
def test_a_tensor_of_another_shape_or_type(name, tmp_path):
    folder, random = copy_of(name, tmp_path), np.random.default_rng(0)
    original = read_tensors(folder)
    keys, refused = sorted(key for key in original if "down_proj" in key), 0
    for _ in range(12):
        key, change = random.choice(keys), _CHANGES[random.integers(len(_CHANGES))]
        changed = original | {key: np.array(change(original[key]), order="C")}
        save_file(changed, folder / "model.safetensors")
        refused += refuses_or_loads_the_same(folder, name)
    assert refused >= 2


_UNREAD = ("meta", "input_activations")


def paths_in(settings):
    for key, value in settings.items():
        yield (key,)
        if isinstance(value, dict) and key not in _UNREAD:
            yield from ((key, *path) for path in paths_in(value))


@pytest.mark.parametrize("name", IMPORTED)
def test_an_odd_setting(name):
    """A setting may change what the tensors mean, so a load need only be well formed."""
    tensors, random = read_tensors(QUANTIZED / name), np.random.default_rng(0)
    layer = {key: value for key, value in tensors.items() if "down_proj" in key}
    config, refused = config_of(name), 0
    paths = list(paths_in(config))
    for _ in range(150):
        (*outer, key), changed = paths[random.integers(len(paths))], copy.deepcopy(config)
        functools.reduce(operator.getitem, outer, changed)[key] = ODD_VALUES[
            random.integers(len(ODD_VALUES))
        ]
        try:
            weight = pk.models.import_weight(layer, changed, device="cpu")
        except ValueError as error:
            message = str(error)
        else:
            weight._check_leaves("weight")
            assert weight.shape[-1] == 64
            continue
        assert message.startswith(("quantization_config: ", "source: "))
        refused += 1
    assert refused
