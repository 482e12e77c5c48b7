"""Has sentence-transformers save a tiny model in `sentence/`, and encode texts with variants of it.

It needs the `bench` extra: python tests/models/make_sentence_fixtures.py
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_cases import CASES, FOLDER, PROMPT_NAMES, TEXTS, WORDS, changed
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules


def write(scratch):
    torch.manual_seed(0)
    shutil.copytree(FOLDER.parent / "fixtures" / "bert", scratch, dirs_exist_ok=True)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(scratch)
    first = modules.Transformer(scratch, max_seq_length=14, model_kwargs={"dtype": torch.float32})
    rest = [
        modules.Pooling(20, ("cls", "mean")),
        modules.Dense(40, 12, activation_function=torch.nn.GELU()),
        modules.Dropout(0.5),
        modules.Normalize(),
        modules.LayerNorm(12),
        modules.Dense(12, 12, bias=False, activation_function=None, use_residual=True),
        modules.Dense(12, 10, use_residual=True),
        modules.Normalize(),
    ]
    for parameter in torch.nn.ModuleList(rest).parameters():
        parameter.data.normal_(std=0.4)
    model = SentenceTransformer(
        modules=[first, *rest], prompts={"query": "query: "}, truncate_dim=7, device="cpu"
    )
    shutil.rmtree(FOLDER, ignore_errors=True)
    model.save(str(FOLDER / "model"), create_model_card=False)


def vectors(changes):
    with tempfile.TemporaryDirectory() as scratch:
        model = SentenceTransformer(str(changed(changes, Path(scratch))), device="cpu")
        return np.stack([model.encode(TEXTS, prompt_name=name) for name in PROMPT_NAMES])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(scratch)
    np.savez(FOLDER / "vectors.npz", **{name: vectors(x) for name, x in CASES.items()})
