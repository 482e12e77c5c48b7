"""Makes `quantized/`: one tiny model as each real writer quantizes, saves and dequantizes it.

Beside the `bench` extra it needs compressed-tensors, auto-round, gptqmodel, nvidia-modelopt and
qwix, and no GPU. Name the folders to make again, or none for all:

    python tests/models/make_quantized_fixtures.py gptq_4bit awq

A folder's expected.npz holds the writer's dequantization of one matrix, as float32 [..., K, N], and
the logits that Transformers gives with all of the writer's dequantized matrices.
make_fp8_fixtures.py makes the `fp8` ones.
"""

import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

FOLDER = Path(__file__).parent / "quantized"
SIZES = {
    "vocab_size": 16,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TOKENS = torch.tensor([[3, 1, 4, 15, 9, 2, 6, 5]])
CALIBRATION = torch.randint(0, 16, (8, 64), generator=torch.Generator().manual_seed(0))


def float_model(family="llama", dtype=torch.float16):
    torch.manual_seed(0)
    sizes = SIZES if family == "llama" else SIZES | EXPERTS
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.2)
        if name.endswith("down_proj.weight"):
            # Columns of one sign put zero points at the ends of their range.
            parameter.data[1], parameter.data[10] = parameter[1].abs(), -parameter[10].abs()
    return model.to(dtype).eval()


def tokenizer():
    backend = Tokenizer(models.WordLevel({str(i): i for i in range(16)}, unk_token="0"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="0", bos_token="1", eos_token="2"
    )


def saved_layers(folder, marker):
    """Each quantized layer's tensors, as they are in the file."""
    tensors = load_file(folder / "model.safetensors")
    names = [name.removesuffix(f".{marker}") for name in tensors if name.endswith(f".{marker}")]
    return {
        name: {k[len(name) + 1 :]: v for k, v in tensors.items() if k.startswith(f"{name}.")}
        for name in names
    }


def add_config(folder, quantization_config):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | {"quantization_config": quantization_config}
    path.write_text(json.dumps(config, indent=2))


def gptqmodel(folder, **settings):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # Its default fails on two cores.
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    with tempfile.TemporaryDirectory() as source:
        float_model().save_pretrained(source)
        tokenizer().save_pretrained(source)
        config = QuantizeConfig(
            **settings, device="cpu", pack_impl="original", offload_to_disk=False
        )
        model = GPTQModel.load(source, config, dtype=torch.float16)
        rows = [{"input_ids": row.tolist(), "attention_mask": [1] * 64} for row in CALIBRATION]
        model.quantize(rows, backend=BACKEND.TORCH)
        model.save(str(folder))
    model = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
    layers = {name: m for name, m in model.model.named_modules() if hasattr(m, "qweight")}
    for layer in layers.values():
        layer.scales = layer.scales.float()
    return {f"{name}.weight": layer.dequantize_weight().T for name, layer in layers.items()}


def run_auto_round(folder, format, **settings):
    from auto_round import AutoRound

    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as output:
        float_model().save_pretrained(source)
        tokenizer().save_pretrained(source)
        rounder = AutoRound(source, iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
        rounder.quantize_and_save(output, format=format)
        shutil.copytree(next(Path(output).rglob("model.safetensors")).parent, folder)


def auto_round(folder, format, **settings):
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    run_auto_round(folder, format, **settings)

    def dequantized(parts):
        bits, size, scales = settings["bits"], settings["group_size"], parts["scales"].float()
        if format == "auto_awq":
            return dequantize_gemm(parts["qweight"], parts["qzeros"], scales, bits, size)
        rows = len(parts["qweight"]) * 32 // bits
        layer = QuantLinear(bits, size, rows, scales.shape[1], bias=False)
        layer.qweight, layer.qzeros, layer.scales = parts["qweight"], parts["qzeros"], scales
        return layer(torch.eye(rows))

    return {f"{k}.weight": dequantized(v).T for k, v in saved_layers(folder, "qweight").items()}


def compressed_tensors(folder, *groups):
    """Each group is a preset's name, its targets, and changes to its weights' settings."""
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.compressors.base import BaseCompressor
    from compressed_tensors.compressors.nvfp4 import base as fp4
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    schemes = {}
    for index, (preset, targets, changes) in enumerate(groups):
        scheme = schemes[f"group_{index}"] = q.preset_name_to_scheme(preset, targets)
        scheme.weights = q.QuantizationArgs(**scheme.weights.model_dump() | changes)
    model = float_model(dtype=torch.bfloat16)
    ignore = ["lm_head", "re:.*k_proj"]
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups=schemes, ignore=ignore))
    layers = {name: m for name, m in model.named_modules() if hasattr(m, "weight_scale")}
    for layer in layers.values():
        settings, weight, outer = layer.quantization_scheme.weights, layer.weight, None
        height, width = settings.block_structure or (
            len(weight) if settings.strategy == "tensor" else 1,
            settings.group_size or weight.shape[1],
        )
        pool = partial(torch.nn.functional.max_pool2d, kernel_size=(height, width), ceil_mode=True)
        lowest, highest = -pool(-weight[None])[0], pool(weight[None])[0]
        if hasattr(layer, "weight_global_scale"):
            outer = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
        scale, zero_point = calculate_qparams(lowest, highest, settings, outer)
        layer.weight_scale.copy_(scale.reshape(layer.weight_scale.shape))
        if not settings.symmetric:
            layer.weight_zero_point.copy_(zero_point.reshape(layer.weight_scale.shape))
        for name in ("input_scale", "input_global_scale"):
            if hasattr(layer, name):
                getattr(layer, name).fill_(1.0)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    # Its FP4 reader would round each weight to bfloat16.
    fp4.unpack_fp4_from_uint8 = partial(fp4.unpack_fp4_from_uint8, dtype=torch.float32)
    weights = {}
    for name, parts in saved_layers(folder, "weight_scale").items():
        scheme = layers[name].quantization_scheme
        if parts["weight_scale"].dtype == torch.bfloat16:
            parts["weight_scale"] = parts["weight_scale"].float()
        reader = BaseCompressor.get_value_from_registry(
            getattr(scheme.format, "value", scheme.format)
        )
        weights[f"{name}.weight"] = reader.decompress(parts, scheme)["weight"]
    return weights


def modelopt(folder, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = float_model(dtype=torch.bfloat16)
    model.config.architectures = ["LlamaForCausalLM"]
    mtq.quantize(model, getattr(mtq, recipe), lambda model: model(CALIBRATION))
    export_hf_checkpoint(model, export_dir=folder)

    def dequantized(parts):
        codes, scale = parts["weight"], parts["weight_scale"]
        if codes.dtype != torch.uint8:
            return from_quantized_weight(codes, scale, "fp8", torch.float32)
        weight = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
        return weight.dequantize(
            scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
        )

    return {f"{k}.weight": dequantized(v) for k, v in saved_layers(folder, "weight_scale").items()}


def mxfp4_experts(folder):
    """The layout of gpt-oss, whose writer needs a GPU. ModelOpt rounds and Transformers reads."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = float_model("qwen3_moe", torch.bfloat16)
    model.save_pretrained(folder)
    tensors, weights = dict(model.state_dict()), {}
    for name in [name for name in tensors if ".experts." in name]:
        weight, is_fused = tensors.pop(name), name.endswith("gate_up_proj")
        if is_fused:
            weight = torch.stack(weight.chunk(2, 1), 2).flatten(1, 2)
        packed, scales = MXFP4QTensor.quantize(weight, 32)
        blocks = tensors[f"{name}_blocks"] = packed._quantized_data.unflatten(-1, (-1, 16))
        scales = tensors[f"{name}_scales"] = scales.reshape(blocks.shape[:-1])
        weight = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
        weights[name] = torch.cat([weight[:, ::2], weight[:, 1::2]], 1) if is_fused else weight
    save_file(tensors, folder / "model.safetensors")
    add_config(folder, transformers.Mxfp4Config().to_dict())
    return weights


def record(folder, weights):
    family = json.loads((folder / "config.json").read_text())["model_type"]
    model, stored = float_model(family, torch.float32), load_file(folder / "model.safetensors")
    model.load_state_dict({k: weights.get(k, stored.get(k)).float() for k in model.state_dict()})
    down = next(weight for name, weight in weights.items() if "down_proj" in name)
    arrays = {"tokens": TOKENS, "logits": model(TOKENS).logits, "down": down.float().mT}
    for path in folder.iterdir():
        if path.name not in ("config.json", "model.safetensors", "hf_quant_config.json"):
            path.unlink()
    np.savez_compressed(folder / "expected.npz", **{k: a.numpy() for k, a in arrays.items()})


def qwix_arrays():
    """Each array's fields as bytes, so that the tests can rebuild it without Qwix."""
    import jax.numpy as jnp
    import qwix

    weight = jnp.asarray(np.random.default_rng(0).normal(size=(2, 64, 6)), jnp.float32)
    grouped = {"channelwise_axes": [0, 2], "tiled_axes": {1: 32}}
    cases = {
        "int8_channel": (jnp.int8, {"channelwise_axes": [0, 2]}),
        "int8_rows": (jnp.int8, {"channelwise_axes": [1]}),
        "int4_zero_point": (jnp.int4, grouped | {"calibration_method": "minmax"}),
        "int3": ("int3", grouped),
        "fp8_tensor": (jnp.float8_e4m3fn, {}),
        "fp8_block": (jnp.float8_e5m2, {"tiled_axes": {1: 16, 2: 3}}),
        "nf4": ("nf4", grouped),
        "mxfp4": ("mxfp4", grouped),
        "nvfp4": ("nvfp4", grouped | {"tiled_axes": {1: 16}}),
    }
    arrays = {}
    for name, (qtype, options) in cases.items():
        array = qwix.quantize(weight, qtype, **options)
        fields = {
            "qvalue": np.asarray(array.qvalue).astype(np.float32),
            "dtype": array.qvalue.dtype.name,
            "qtype": qtype if isinstance(qtype, str) else "",
            "scale": array.scale,
            "dequantized": qwix.dequantize(array),
        }
        if array.zero_point is not None:
            fields["zero_point"] = np.asarray(array.zero_point).astype(np.float32)
        arrays |= {f"{name}.{field}": value for field, value in fields.items()}
    np.savez_compressed(FOLDER / "qwix.npz", **arrays)


def one_scheme(preset, **changes):
    return lambda folder: compressed_tensors(folder, (preset, ["Linear"], changes))


ORDERED = {"desc_act": True, "act_group_aware": False, "sym": False}
WRITERS = {
    "gptq_act_order": partial(gptqmodel, bits=4, group_size=32, **ORDERED),
    "gptq_3bit": partial(gptqmodel, bits=3, group_size=64, **ORDERED),
    "gptq_v2_2bit": partial(gptqmodel, bits=2, group_size=16, format="gptq_v2", sym=False),
    "gptq_mixed": partial(
        gptqmodel,
        bits=4,
        group_size=32,
        act_group_aware=False,
        dynamic={".*down_proj": {"bits": 8, "group_size": -1}},
    ),
    "gptq_4bit": partial(auto_round, format="auto_gptq", bits=4, group_size=32, sym=True),
    "awq": partial(auto_round, format="auto_awq", bits=4, group_size=32, sym=False),
    "ct_int4_zero_points": one_scheme("W4A16_ASYM", group_size=32),
    "ct_mixed": lambda folder: compressed_tensors(
        folder,
        ("W3A16", ["re:.*down_proj"], {"group_size": 32, "symmetric": False}),
        ("W4A16", ["re:.*(gate|up)_proj"], {"group_size": 32}),
        (
            "W8A16",
            ["re:.*q_proj", "re:.*embed_tokens"],
            {"strategy": "channel", "group_size": None},
        ),
        ("FP8", ["re:.*v_proj"], {}),
        ("MXFP8A16", ["re:.*o_proj"], {}),
    ),
    "ct_int8": one_scheme("W8A8", symmetric=False),
    "ct_fp8_channel": one_scheme("FP8_DYNAMIC"),
    "ct_fp8_block": one_scheme("FP8_BLOCK", block_structure=[48, 64]),
    "ct_mxfp4": one_scheme("MXFP4A16"),
    "ct_nvfp4": one_scheme("NVFP4"),
    "modelopt_fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt_nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "mxfp4_experts": mxfp4_experts,
}

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:] or ["qwix", *reversed(WRITERS)]:
        if name == "qwix":
            qwix_arrays()
            continue
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        with torch.no_grad():
            record(FOLDER / name, WRITERS[name](FOLDER / name))
