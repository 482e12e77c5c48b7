"""Each importer against the dequantization of the writer that made its fixture."""

import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models.checkpoints import (
    IMPORTED,
    QUANTIZED,
    config_of,
    copy_of,
    edit_json,
    edit_tensors,
    expected,
    loaded,
    read_tensors,
    relative_error,
)

import portakern as pk

DOWN = "model.layers.0.mlp.down_proj"
QWIX = dict(np.load(QUANTIZED / "qwix.npz"))


def down_of(model):
    down = model.layers[0].mlp.down
    return getattr(down, "kernel", down).get_value()


def assert_has_the_values(weight, wanted):
    # Two levels of scales may be multiplied in either order. All else is exact.
    tolerance = 0 if weight.outer_scales is None else 3e-7
    np.testing.assert_allclose(weight.dequantize(), wanted, rtol=tolerance, atol=0)


def layer_of(name):
    tensors = read_tensors(QUANTIZED / name)
    return {key.removeprefix(f"{DOWN}."): v for key, v in tensors.items() if key.startswith(DOWN)}


def qarray(name):
    fields = {key.partition(".")[2]: v for key, v in QWIX.items() if key.startswith(f"{name}.")}
    dtype, points = jnp.dtype(getattr(jnp, str(fields["dtype"]))), fields.get("zero_point")
    return SimpleNamespace(
        qvalue=fields["qvalue"].astype(dtype),
        scale=fields["scale"],
        zero_point=None if points is None else points.astype(dtype),
        qtype=str(fields["qtype"]) or dtype,
    )


def test_every_fixture_is_listed():
    assert {path.name for path in QUANTIZED.iterdir() if path.is_dir()} == IMPORTED.keys()


@pytest.mark.parametrize("name", IMPORTED)
def test_a_layer_has_its_writers_values(name):
    layer = DOWN.replace("mlp", "mlp.experts") if name.endswith("_experts") else DOWN
    alone = pk.models.import_weight(QUANTIZED / name, device="cpu", layer=layer)
    assert alone.format == IMPORTED[name]
    assert_has_the_values(alone, expected(name)["down"])
    jax.tree.map(np.testing.assert_array_equal, down_of(loaded(name)), alone)


_USUAL = ("gptq_act_order", "ct_mixed", "mxfp4_experts")


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        pytest.param(name, kernel, marks=[] if name in _USUAL else pytest.mark.thorough)
        for name, kernel in [*((name, "native") for name in IMPORTED), ("gptq_4bit", "xla")]
    ],
)
def test_logits_are_those_of_the_writers_weights(name, kernel):
    model, wanted = loaded(name), expected(name)
    with pk.use(kernel):
        run = jax.jit(lambda model, tokens: model(tokens))
        assert relative_error(run(model, wanted["tokens"]), wanted["logits"]) < 1e-5
        records = pk.explain(run, model, wanted["tokens"])
    assert {r.kernel for r in records if r.op in ("matmul", "gated_mlp", "ragged_dot")} == {kernel}


def test_each_layer_of_a_mixed_checkpoint_keeps_its_own_format():
    model = loaded("ct_mixed")
    attention, mlp = model.layers[0].attention, model.layers[0].mlp
    layers = attention.query, attention.key, attention.value, attention.out, mlp.up, model.head
    weights = [layer.kernel.get_value() for layer in layers]
    formats = [w.format if isinstance(w, pk.QuantizedArray) else None for w in weights]
    assert formats == ["int8", None, "fp8_e4m3", "mxfp8", "int4", None]
    assert model.embed.embedding.get_value().format == "int8"


@pytest.mark.parametrize("name", ["gptq_act_order", "awq", "fp8_block", "modelopt_nvfp4"])
def test_a_layer_from_arrays_or_from_one_file(name):
    config, file = config_of(name), QUANTIZED / name / "model.safetensors"
    for source, layer in ((layer_of(name), None), (file, DOWN)):
        weight = pk.models.import_weight(source, config, device="cpu:2", layer=layer)
        assert_has_the_values(weight, expected(name)["down"])
        assert weight.codes.devices() == {jax.devices()[2]}


def test_gpt_oss_experts_are_read_as_transformers_loads_them():
    wanted, weights = np.load(QUANTIZED / "gpt_oss.npz"), {}
    for name in ("gate_up_proj", "down_proj"):
        layer = f"model.layers.0.mlp.experts.{name}"
        weight = pk.models.import_weight(QUANTIZED / "mxfp4_experts", device="cpu", layer=layer)
        assert_has_the_values(weight, wanted[name])
        weights[name] = weight
    both = np.asarray(pk.ragged_dot(wanted["inputs"], weights["gate_up_proj"], [1, 1]))
    gate, up = both[:, ::2].clip(None, 7), both[:, 1::2].clip(-7, 7)
    out = pk.ragged_dot((up + 1) * gate / (1 + np.exp(-1.702 * gate)), weights["down_proj"], [1, 1])
    assert relative_error(out, wanted["outputs"]) < 1e-5


def test_experts_that_share_a_stack_of_scales_must_be_alike(tmp_path):
    name = "model.layers.0.mlp.experts.1.up_proj.weight"
    edit_tensors(
        folder := copy_of("fp8_experts", tmp_path), lambda t: t.update({name: t[name][1:]})
    )
    with pytest.raises(ValueError, match=f"{name} must be a matrix of the shape and type of"):
        pk.models.load(folder, device="cpu")


def uniform_gptq(bits, stored_zero, **settings):
    """The one value of a layer whose codes are all one above the middle, and whose scales are 1."""

    def words(field):
        row = sum(field << bits * index for index in range(32))
        return np.frombuffer(row.to_bytes(4 * bits, "little"), np.uint32)

    tensors = {
        "qweight": np.tile(words((1 << bits - 1) + 1)[:, None], (1, 32)),
        "qzeros": words(stored_zero)[None],
        "scales": np.ones((1, 32), np.float16),
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32} | settings
    (value,) = np.unique(pk.models.import_weight(tensors, config, device="cpu").dequantize())
    return value


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
def test_a_symmetric_gptq_layer_is_read_whichever_version_it_is_labelled(bits, label):
    middle = 1 << bits - 1
    for stored in (middle - 1, middle):
        for settings in ({"sym": True}, {}, {"meta": {"quantizer": ["gptqmodel:5.0"]}}):
            assert uniform_gptq(bits, stored, checkpoint_format=label, **settings) == 1


def test_other_gptq_zero_points_follow_the_label():
    assert uniform_gptq(4, 8, sym=False) == 0
    assert uniform_gptq(4, 7, sym=False, checkpoint_format="gptq_v2") == 2
    with pytest.warns(UserWarning, match="qzeros holds zero points other than 8.*sym is true"):
        assert uniform_gptq(4, 0, sym=True) == 8


@pytest.mark.parametrize(
    ("name", "method"), [("modelopt_fp8", "fp8"), ("ct_fp8_channel", "fbgemm_fp8")]
)
def test_fp8_methods_that_share_a_layout(name, method):
    weight = pk.models.import_weight(layer_of(name), {"quant_method": method}, device="cpu")
    assert_has_the_values(weight, expected(name)["down"])


def test_act_order_in_compressed_tensors():
    layer, config = layer_of("ct_int4_zero_points"), config_of("ct_int4_zero_points")
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    # Shuffling whole words moves the inputs in runs of eight.
    words = np.random.default_rng(0).permutation(12)
    inputs = np.arange(96).reshape(12, 8)[words].reshape(-1)
    layer |= {"weight_packed": layer["weight_packed"][:, words], "weight_g_idx": inputs // 32}
    weight = pk.models.import_weight(layer, config, device="cpu")
    assert_has_the_values(weight, expected("ct_int4_zero_points")["down"][inputs])


@pytest.mark.parametrize("name", sorted({key.partition(".")[0] for key in QWIX}))
def test_a_qwix_array_has_qwixs_values(name):
    weight = pk.models.import_weight(qarray(name), device="cpu")
    assert_has_the_values(weight, QWIX[f"{name}.dequantized"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qvalue": np.zeros((2, 64, 6), np.int32)}, "qvalue is int32"),
        ({"qvalue": np.zeros(64, np.int8)}, r"must be a weight"),
        ({"qvalue": np.full((2, 64, 6), 9, np.int8), "qtype": "int3"}, "not int3"),
        ({"scale": np.ones((2, 5, 6))}, "does not tile"),
        ({"scale": np.full((2, 1, 6), np.nan)}, "NaN"),
        ({"zero_point": np.full((2, 1, 6), 0.5)}, "zero_point must fit"),
    ],
)
def test_a_bad_qwix_array(changes, message):
    array = SimpleNamespace(**vars(qarray("int8_channel")) | changes)
    with pytest.raises(ValueError, match=message):
        pk.models.import_weight(array, device="cpu")


@pytest.mark.parametrize(
    ("name", "file"),
    [("gptq_act_order", "quantize_config.json"), ("modelopt_nvfp4", "hf_quant_config.json")],
)
def test_settings_in_a_file_of_their_own(name, file, tmp_path):
    folder = copy_of(name, tmp_path)
    if not (folder / file).exists():
        (folder / file).write_text(json.dumps(config_of(name)), "utf-8-sig")
    edit_json(folder / "config.json", quantization_config=None)
    assert_has_the_values(down_of(pk.models.load(folder, device="cpu")), expected(name)["down"])


def gptq_experts(folder, edit_last):
    """Makes three experts of a GPTQ checkpoint's MLP, and edits the last one's down projection."""

    def split(tensors):
        for key in [key for key in tensors if ".mlp." in key]:
            value = tensors.pop(key)
            tensors |= {key.replace(".mlp.", f".mlp.experts.{e}."): value.copy() for e in range(3)}
        tensors["model.layers.0.mlp.gate.weight"] = np.ones((3, 64), np.float16)
        edit_last(tensors, "model.layers.0.mlp.experts.2.down_proj")

    edit_tensors(folder, split)
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2}
    edit_json(folder / "config.json", model_type="mixtral", architectures=[], **experts)


def test_only_some_experts_have_zero_points_or_a_row_order(tmp_path):
    def make_plain(tensors, layer):
        tensors[f"{layer}.qzeros"].fill(0x77777777)
        tensors[f"{layer}.g_idx"].sort()

    gptq_experts(folder := copy_of("gptq_act_order", tmp_path), make_plain)
    layer = "model.layers.0.mlp.experts.2.down_proj"
    plain = pk.models.import_weight(folder, device="cpu", layer=layer)
    assert (plain.zero_points, plain.row_order) == (None, None)
    wanted = [expected("gptq_act_order")["down"]] * 2 + [plain.dequantize()]
    assert_has_the_values(down_of(pk.models.load(folder, device="cpu")), np.stack(wanted))


def test_experts_in_different_formats_are_named(tmp_path):
    def make_floats(tensors, layer):
        for part in ("qweight", "qzeros", "scales", "g_idx"):
            del tensors[f"{layer}.{part}"]
        tensors[f"{layer}.weight"] = np.ones((64, 96), np.float16)

    gptq_experts(folder := copy_of("gptq_act_order", tmp_path), make_floats)
    with pytest.raises(ValueError, match=r"experts.2.down_proj.weight is float16, but .* is int4"):
        pk.models.load(folder, device="cpu")


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("name", ["gptq_act_order", "modelopt_nvfp4"])
@pytest.mark.thorough
def test_an_imported_model_on_a_mesh(name, kind):
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices()[:2])
    model, wanted = pk.models.load(QUANTIZED / name, device=mesh), expected(name)
    assert model.layers[0].mlp.up.kernel.get_value().codes.sharding.spec[0] == "x"
    logits = jax.jit(lambda model: model(wanted["tokens"]))(model)
    assert relative_error(logits, wanted["logits"]) < 1e-5


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (QUANTIZED / "awq", {}, "layer must name one of source's 7 quantized layers"),
        (QUANTIZED / "awq", {"layer": "lm_head"}, "got 'lm_head'"),
        (QUANTIZED / "awq" / "model.safetensors", {}, "quantization_config is needed"),
        (QUANTIZED / "awq", {"quantization_config": "awq"}, "must be a mapping"),
        ({"qweight": [[1]]}, {}, "NumPy or JAX arrays"),
        ({}, {"quantization_config": {"quant_method": "fp8"}}, "no quantized layer"),
        (3, {}, "source must be"),
    ],
)
def test_bad_arguments(source, options, message):
    with pytest.raises(ValueError, match=message):
        pk.models.import_weight(source, device="cpu", **options)
