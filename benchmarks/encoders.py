"""Text embeddings and image classes, beside Transformers on PyTorch and ONNX Runtime."""

from typing import Any

import jax
import numpy as np
import timing
import torch
import transformers
from huggingface_hub import hf_hub_download
from timing import ONNX, OURS, PYTORCH

import portakern as pk

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
VIT, UNPACKED = "google/vit-base-patch16-224", "under jit"
_TEXTS, _LONGEST = 32, 128
_random = np.random.default_rng(0)


def _checked(rivals: dict[str, Any], rounds: int) -> dict[str, timing.Timing]:
    wanted = rivals[PYTORCH]()
    for name, run in rivals.items():
        np.testing.assert_allclose(run(), wanted, atol=1e-4, err_msg=name)
    return timing.in_turns(rivals, rounds)


def embeddings(rounds: int) -> dict[str, timing.Timing]:
    """The texts have from 8 to 128 tokens. Under `jax.jit`, `embed` computes the padding too."""
    import onnxruntime

    lengths = np.append(_random.integers(8, _LONGEST, _TEXTS - 1), _LONGEST)
    mask = (np.arange(_LONGEST) < lengths[:, None]).astype(np.int64)
    tokens = _random.integers(1000, 30_000, mask.shape) * mask
    model, peer = (
        pk.models.load(MINILM, device="cpu"),
        transformers.AutoModel.from_pretrained(MINILM),
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = timing.threads()
    session = onnxruntime.InferenceSession(hf_hub_download(MINILM_ONNX, "onnx/model.onnx"), options)
    feeds = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}

    def pooled(states: np.ndarray) -> np.ndarray:
        sums = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    @torch.inference_mode()
    def in_pytorch() -> np.ndarray:
        return pooled(peer(torch.tensor(tokens), torch.tensor(mask)).last_hidden_state.numpy())

    traced = jax.jit(pk.models.embed)
    rivals = {
        OURS: lambda: np.asarray(pk.models.embed(model, tokens, mask)),
        UNPACKED: lambda: np.asarray(traced(model, tokens, mask)),
        PYTORCH: in_pytorch,
        ONNX: lambda: pooled(session.run(None, feeds)[0]),
    }
    return _checked(rivals, rounds)


def images(rounds: int) -> dict[str, timing.Timing]:
    pixels = _random.uniform(-1, 1, (8, 224, 224, 3)).astype(np.float32)
    model, run = pk.models.load(VIT, device="cpu"), jax.jit(lambda model, pixels: model(pixels))
    peer = torch.inference_mode()(transformers.AutoModelForImageClassification.from_pretrained(VIT))
    planes = torch.tensor(pixels).permute(0, 3, 1, 2).contiguous()
    rivals = {
        OURS: lambda: np.asarray(run(model, pixels)),
        PYTORCH: lambda: peer(planes).logits.numpy(),
    }
    return _checked(rivals, rounds)
