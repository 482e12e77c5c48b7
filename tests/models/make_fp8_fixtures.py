"""Makes the `fp8` folders of `quantized/`, and has Transformers read back the `mxfp4` one.

It needs accelerate, auto-round, torch and transformers, and no GPU. Name what to make again, or
nothing for all:

    python tests/models/make_fp8_fixtures.py fp8_block
"""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from make_quantized_fixtures import (
    FOLDER,
    SIZES,
    add_config,
    float_model,
    record,
    run_auto_round,
    saved_layers,
)
from safetensors.torch import load_file, save_file


def read_by_transformers(folder):
    """On a CPU it expands the weights as it loads them."""
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values()), found
    return model.float()


def auto_round_blocks(folder, block):
    run_auto_round(folder, "fp8", scheme="FP8_BLOCK", group_size=block)
    return read_by_transformers(folder).state_dict()


def auto_round_edge_blocks(folder, block):
    """Transformers takes the block size from the scales' shape, and so needs whole blocks."""
    from auto_round.utils.weight_handler import _dequant_fp8_linear_weight as expand

    run_auto_round(folder, "fp8", scheme="FP8_BLOCK", group_size=block)
    layers = saved_layers(folder, "weight_scale_inv")
    with mock.patch.object(torch, "bfloat16", torch.float32):  # It would round each product.
        return {
            f"{name}.weight": expand(parts["weight"], parts["weight_scale_inv"], list(block))
            for name, parts in layers.items()
        }


def transformers_fp8(folder, family, **settings):
    """Its check for a GPU is turned off: only running the quantized model needs one."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = transformers.FineGrainedFP8Config(**settings)
    with (
        tempfile.TemporaryDirectory() as source,
        mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"),
    ):
        float_model(family, torch.bfloat16).save_pretrained(source)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source, quantization_config=config
        )
        model.save_pretrained(folder)
    if family == "llama":
        return read_by_transformers(folder).state_dict()
    # Its CPU loader cannot pair experts with stacked scales, so it expands the model in memory.
    state, expand = model.state_dict(), Fp8Dequantize(None)._dequantize_one
    return {
        name: expand(weight, state[f"{name}_scale_inv"], torch.float32)
        for name, weight in state.items()
        if f"{name}_scale_inv" in state
    }


def gpt_oss():
    """Loads the experts of `mxfp4_experts` as part of a gpt-oss checkpoint, and runs each."""
    stored = load_file(FOLDER / "mxfp4_experts" / "model.safetensors")
    sizes = SIZES | {"intermediate_size": 32, "num_local_experts": 2, "num_experts_per_tok": 1}
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes))
    with tempfile.TemporaryDirectory() as name:
        model.save_pretrained(folder := Path(name))
        tensors = load_file(folder / "model.safetensors")
        tensors = {k: v for k, v in tensors.items() if not k.endswith("_proj")}
        tensors |= {k: v for k, v in stored.items() if ".experts." in k}
        save_file(tensors, folder / "model.safetensors")
        add_config(folder, transformers.Mxfp4Config().to_dict())
        experts = read_by_transformers(folder).model.layers[0].mlp.experts
    inputs = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    arrays = {
        "inputs": inputs,
        "outputs": experts(inputs, torch.tensor([[0], [1]]), torch.ones(2, 1)),
        "gate_up_proj": experts.gate_up_proj,
        "down_proj": experts.down_proj,
    }
    np.savez_compressed(
        FOLDER / "gpt_oss.npz", **{k: a.detach().numpy() for k, a in arrays.items()}
    )


WRITERS = {
    "fp8_block": partial(auto_round_blocks, block=(16, 32)),
    "fp8_edge_blocks": partial(auto_round_edge_blocks, block=(48, 64)),
    "fp8_tensor": partial(transformers_fp8, family="llama", weight_block_size=None),
    "fp8_experts": partial(
        transformers_fp8, family="qwen3_moe", weight_block_size=(16, 32), scale_fmt="ue8m0"
    ),
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or [*WRITERS, "gpt_oss"]:
        if name == "gpt_oss":
            gpt_oss()
            continue
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        record(FOLDER / name, WRITERS[name](FOLDER / name))
