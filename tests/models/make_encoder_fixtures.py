"""Makes tiny encoders and speech models in `fixtures/`, and PEFT's adapters in `adapters/`.

Transformers, sentence-transformers and PEFT write each, and what they compute from it. It also
records a few results of published models. It needs the `bench` extra:
python tests/models/make_encoder_fixtures.py
"""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from make_family_fixtures import fill
from sentence_transformers import SentenceTransformer
from sentence_transformers.models import Pooling

HERE = Path(__file__).parent
SIZES = {
    "hidden_size": 20,
    "intermediate_size": 26,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "layer_norm_eps": 1e-2,
}
TEXT = SIZES | {"vocab_size": 67, "max_position_embeddings": 23, "type_vocab_size": 3}
IMAGE = SIZES | {"image_size": [9, 14], "patch_size": [4, 3], "num_channels": 2}
SPEECH = {
    "vocab_size": 67,
    "d_model": 24,
    "num_mel_bins": 7,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 18,
    "decoder_ffn_dim": 22,
    "max_source_positions": 9,
    "max_target_positions": 31,
    "scale_embedding": True,
    "begin_suppress_tokens": None,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 2),
}
UNTIED = {"tie_word_embeddings": False, "hidden_act": "relu"}
CHECKPOINTS = {
    "bert": ("BertModel", TEXT),
    "bert-words": ("BertForMaskedLM", TEXT | {"hidden_act": "gelu_new"}),
    "bert-classes": ("BertForSequenceClassification", TEXT | {"num_labels": 3}),
    "bert-tags": ("BertForTokenClassification", TEXT | {"num_labels": 5}),
    "roberta-words": ("RobertaForMaskedLM", TEXT | UNTIED | {"pad_token_id": 2}),
    "roberta-spans": ("RobertaForQuestionAnswering", TEXT),
    "xlm-roberta-classes": ("XLMRobertaForSequenceClassification", TEXT),
    "camembert-tags": ("CamembertForTokenClassification", TEXT),
    "vit": ("ViTModel", IMAGE | {"qkv_bias": False, "head_dim": 7, "pooler_output_size": 3}),
    "vit-classes": ("ViTForImageClassification", IMAGE | {"num_labels": 5, "hidden_act": "relu"}),
    "whisper": ("WhisperForConditionalGeneration", SPEECH),
}
ADAPTERS = {
    "mistral": {
        "target_modules": ["q_proj", "v_proj", "down_proj", "lm_head"],
        "rank_pattern": {"down_proj": 5},
        "alpha_pattern": {r"1\.self_attn\.v_proj": 11},
        "use_rslora": True,
    },
    "phi3": {"target_modules": "all-linear"},
    "gpt2": {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True},
    "bert-classes": {"task_type": "SEQ_CLS"},
    "vit": {"target_modules": ["q_proj", "fc2"]},
}
THEIR_NAMES = {"tokens": "input_ids", "mask": "attention_mask", "pixels": "pixel_values"}
TEXTS = ["The Eiffel Tower is in Paris.", "Kernels", "A longer text, which sets the batch's width."]
PUBLISHED = {
    "sentence-transformers/all-MiniLM-L6-v2": "BertModel",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "BertForSequenceClassification",
    "google-bert/bert-base-uncased": "BertForMaskedLM",
    "dslim/bert-base-NER": "BertForTokenClassification",
    "FacebookAI/roberta-base": "RobertaForMaskedLM",
    "FacebookAI/xlm-roberta-base": "XLMRobertaForMaskedLM",
    "google/vit-base-patch16-224": "ViTForImageClassification",
    "openai/whisper-tiny": "WhisperForConditionalGeneration",
}


def inputs_for(config):
    """By our names, and in our layouts."""
    if config.model_type == "vit":
        return {"pixels": torch.randn(2, *config.image_size, config.num_channels)}
    tokens = torch.randint(3, config.vocab_size, (4, 20))
    if config.model_type == "whisper":
        frames = 2 * config.max_source_positions
        return {"tokens": tokens[:2], "features": torch.randn(2, frames, config.num_mel_bins)}
    mask = torch.arange(20) < torch.tensor([[20], [7], [12], [20]])
    mask[3, :14] = False
    tokens[~mask] = config.pad_token_id
    return {"tokens": tokens, "mask": mask.int(), "token_type_ids": torch.randint(3, (4, 20))}


def run(model, inputs):
    if "features" in inputs:
        return model(inputs["features"].mT, decoder_input_ids=inputs["tokens"]).logits
    given = {THEIR_NAMES.get(name, name): value for name, value in inputs.items()}
    if "pixels" in inputs:
        given["pixel_values"] = inputs["pixels"].permute(0, 3, 1, 2)
    result = model(**given)
    return torch.stack(result[:2], -1) if "start_logits" in result else result[0]


def save(path, arrays):
    np.savez_compressed(path, **{name: np.asarray(array) for name, array in arrays.items()})


def greedy(model, inputs):
    """Whisper's own `generate` would build a prompt of its own."""
    features, prompt = inputs["features"].mT, inputs["tokens"]
    generate = transformers.GenerationMixin.generate
    options = {"decoder_input_ids": prompt, "decoder_start_token_id": int(prompt[0, 0])}
    return generate(model, features, max_new_tokens=8, **options)[:, prompt.shape[1] :]


def write(name, kind, settings):
    torch.manual_seed(0)
    shutil.rmtree(folder := HERE / "fixtures" / name, ignore_errors=True)
    kind = getattr(transformers, kind)
    fill(model := kind(kind.config_class(**settings)).eval())
    arrays = inputs_for(model.config)
    arrays["logits"] = run(model, arrays)
    if name == "whisper":
        # It must do without the tokens that it would have picked.
        arrays["tokens"][:, 0], generation = 5, model.generation_config
        arrays["logits"], generation.eos_token_id = run(model, arrays), None
        generation.suppress_tokens = [int(greedy(model, arrays)[0, 1])]
        generation.begin_suppress_tokens = [int(greedy(model, arrays)[1, 0])]
        generation._from_model_config = False
        arrays["greedy"] = greedy(model, arrays)
        logits, labels = arrays["logits"][:, :-1].mT, arrays["tokens"][:, 1:]
        arrays["loss"] = torch.nn.functional.cross_entropy(logits, labels)
    model.to(torch.bfloat16).save_pretrained(folder)
    if name == "bert":
        model.float()
        states = model(arrays["tokens"], arrays["mask"]).last_hidden_state
        given = {"token_embeddings": states, "attention_mask": arrays["mask"]}
        pooling = Pooling(SIZES["hidden_size"], Pooling.POOLING_MODES[::-1])
        pooled = pooling(given)["sentence_embedding"]
        arrays["embeddings"] = torch.nn.functional.normalize(pooled)
        (folder / "1_Pooling").mkdir()
        pooling.save(str(folder / "1_Pooling"))
        paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        modules = [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(paths.items())
        ]
        (folder / "modules.json").write_text(json.dumps(modules, indent=1) + "\n")
    save(folder / "expected.npz", arrays)


def write_adapter(name, options):
    torch.manual_seed(0)
    base, folder = HERE / "fixtures" / name, HERE / "adapters" / name
    (kind,) = json.loads((base / "config.json").read_text())["architectures"]
    model = getattr(transformers, kind).from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=7, **options)).eval()
    for parameter in (x for x in model.parameters() if x.requires_grad):
        parameter.normal_(std=0.2)
    model.peft_config["default"].base_model_name_or_path = name
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, save_embedding_layers=name == "mistral")
    (folder / "README.md").unlink()
    known = np.load(base / "expected.npz")
    names = known.keys() & {"tokens", "mask", "token_type_ids", "pixels"}
    save(
        folder / "expected.npz", {"logits": run(model, {x: torch.tensor(known[x]) for x in names})}
    )


def waves(*shape):
    """An input that the tests can make again, so that it need not be stored."""
    return torch.tensor(
        np.sin(np.arange(np.prod(shape)) ** 1.1).reshape(shape), dtype=torch.float32
    )


def record(name, kind):
    """At most 64 numbers of the results' last axis, which keeps the file small."""
    model, arrays = getattr(transformers, kind).from_pretrained(name), {}
    if "ViT" in kind:
        inputs = {"pixels": waves(1, 224, 224, 3)}
    elif "Whisper" in kind:
        arrays = {"tokens": torch.tensor([[50258, 50259, 50359, 50363]])}
        inputs = arrays | {"features": waves(1, 3000, 80)}
        arrays["greedy"] = greedy(model, inputs)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
        inputs = arrays = {"tokens": batch.input_ids, "mask": batch.attention_mask}
    logits = run(model, inputs)
    arrays = arrays | {"logits": logits[..., :: -(-logits.shape[-1] // 64)]}
    if kind == "BertModel":
        arrays["embeddings"] = SentenceTransformer(name).encode(TEXTS)
    (folder := HERE / "published").mkdir(exist_ok=True)
    save(folder / f"{name.replace('/', '--')}.npz", arrays)


if __name__ == "__main__":
    with torch.no_grad():
        for name, (kind, settings) in CHECKPOINTS.items():
            write(name, kind, settings)
        for name, options in ADAPTERS.items():
            write_adapter(name, options)
        for name, kind in PUBLISHED.items():
            record(name, kind)
