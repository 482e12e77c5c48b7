"""Makes the adapters in `peft/`, each with PEFT's logits for it. It needs the `bench` extra:

python tests/models/make_adapter_fixtures.py
"""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

HERE = Path(__file__).parent
VALUES = {"target_modules": ["v_proj"]}
BOTH = ["embed_tokens", "lm_head"]
ON_GPT2 = {"target_modules": ["c_attn"], "fan_in_fan_out": True}
# Each has its base, LoraConfig's arguments, and any other class, new tokens or count of labels.
# gemma2, gpt2 and bert-words have tied embeddings.
CASES = {
    "tied-embedding": ("gemma2", VALUES | {"modules_to_save": ["embed_tokens"]}, {}),
    "tied-head": ("gemma2", VALUES | {"modules_to_save": ["lm_head"]}, {}),
    "tied-both": ("gemma2", VALUES | {"modules_to_save": BOTH}, {}),
    "tied-kept": ("gemma2", VALUES | {"modules_to_save": BOTH, "ensure_weight_tying": True}, {}),
    "tied-head-factors": ("gemma2", {"target_modules": ["v_proj", "lm_head"]}, {}),
    "tied-embedding-factors": ("gemma2", {"target_modules": BOTH}, {}),
    "tied-kept-factors": ("gemma2", {"target_modules": BOTH, "ensure_weight_tying": True}, {}),
    "tied-added-tokens": ("gemma2", VALUES, {"added": 3}),
    "tied-added-copy": ("gemma2", VALUES | {"modules_to_save": ["embed_tokens"]}, {"added": 3}),
    "tied-trained-tokens": ("gemma2", VALUES | {"trainable_token_indices": [68, 5]}, {"added": 3}),
    "tied-masked-words": ("bert-words", {"modules_to_save": ["word_embeddings"]}, {}),
    "added-tokens": ("qwen3_5_text", VALUES | {"modules_to_save": BOTH}, {"added": 3}),
    "trained-tokens": (
        "qwen3_5_text",
        VALUES | {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [7, 2]}},
        {},
    ),
    "biases": ("gpt2", ON_GPT2 | {"bias": "all", "layers_to_transform": [1]}, {}),
    "fused-copy": ("gpt2", ON_GPT2 | {"target_modules": ["c_fc"], "modules_to_save": ["attn"]}, {}),
    "wrapped-gemma3": ("gemma3", VALUES, {}),
    "wrapped-qwen3_5": ("qwen3_5", {"target_modules": "all-linear"}, {}),
    "new-classes": (
        "roberta-words",
        {"task_type": "SEQ_CLS"},
        {"kind": "RobertaForSequenceClassification", "labels": 5},
    ),
    "new-pooled-classes": (
        "bert",
        {"task_type": "SEQ_CLS"},
        {"kind": "BertForSequenceClassification", "labels": 1},
    ),
    "new-tags": (
        "bert-classes",
        {"task_type": "TOKEN_CLS"},
        {"kind": "BertForTokenClassification", "labels": 7},
    ),
    "new-spans": (
        "bert-words",
        {"task_type": "QUESTION_ANS"},
        {"kind": "BertForQuestionAnswering"},
    ),
    "no-head": ("roberta-words", {"task_type": "FEATURE_EXTRACTION"}, {"kind": "RobertaModel"}),
    "new-image-classes": (
        "vit",
        VALUES | {"modules_to_save": ["classifier"]},
        {"kind": "ViTForImageClassification", "labels": 3},
    ),
    **{
        f"start-{start}": ("gemma2", VALUES | {"init_lora_weights": start}, {})
        for start in ("orthogonal", "mica", "nora")
    },
}


def load_base(name, kind=None, added=0, labels=None):
    folder = HERE / "fixtures" / name
    kind = kind or json.loads((folder / "config.json").read_text())["architectures"][0]
    options = {} if labels is None else {"num_labels": labels, "ignore_mismatched_sizes": True}
    model = getattr(transformers, kind).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **options
    )
    if added:
        model.resize_token_embeddings(model.config.vocab_size + added, mean_resizing=False)
    return model


def logits_of(model, arrays):
    model = model.eval().get_base_model()
    if "pixels" in arrays:
        return model(torch.tensor(arrays["pixels"]).permute(0, 3, 1, 2))[0].numpy()
    result = model(torch.tensor(arrays["tokens"]))
    return (torch.stack(result[:2], -1) if "start_logits" in result else result[0]).numpy()


def write(name, base, options, changes):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=5, **copy.deepcopy(options))  # It edits lists.
    model = peft.get_peft_model(load_base(base, **changes), config)
    for parameter in (x for x in model.parameters() if x.requires_grad):
        parameter.add_(0.2 * torch.randn_like(parameter))
    shutil.rmtree(folder := HERE / "peft" / name, ignore_errors=True)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    saved = json.loads((path := folder / "adapter_config.json").read_text())
    path.write_text(json.dumps(saved | {"base_model_name_or_path": base}) + "\n")

    arrays = {"tokens": np.array([[3, 5, 66 + changes.get("added", 0), 7, 66, 9]])}
    if base == "vit":
        arrays = {"pixels": np.load(HERE / "fixtures/vit/expected.npz")["pixels"][:1]}
    again = peft.PeftModel.from_pretrained(load_base(base, **changes), folder)
    np.savez(folder / "expected.npz", **arrays, logits=logits_of(again, arrays))


if __name__ == "__main__":
    with torch.no_grad():
        for name, case in CASES.items():
            write(name, *case)
