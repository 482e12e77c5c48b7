"""Changes to the checkpoint in `sentence/model`, whose vectors sentence-transformers gave."""

import json
import shutil
from pathlib import Path

FOLDER = Path(__file__).parent / "sentence"
WORDS = "the ferry leaves at dawn query : passage The Ferry Dawn été Été ete ##s".split()  # noqa: SIM905
TEXTS = [
    "The Ferry leaves at Dawn",
    "",
    "Été dawns [SEP] the Ferry",
    "at Dawn " * 3 + "the ferry leaves " * 9,
    "  été\n",
]
PROMPT_NAMES = (None, "query")
OVERALL, FIRST = "config_sentence_transformers.json", "sentence_bert_config.json"


def older(*modules, **flags):
    """The files as releases 2 and 3 wrote them."""
    listed = [("Transformer", ""), ("Pooling", "1_Pooling"), *modules]
    return {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(listed)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 20}
        | {f"pooling_mode_{flag}": value for flag, value in flags.items()},
        FIRST: {"max_seq_length": 9, "do_lower_case": False},
        OVERALL: {"__version__": {"sentence_transformers": "2.0.0"}},
    }


EVERY_MODE = ["lasttoken", "weightedmean", "mean_sqrt_len_tokens", "mean", "max", "cls"]
# A file's new contents, None to remove it, or a function of its present ones.
CASES = {
    "as saved": {},
    "older, with a dense layer": older(
        ("Dense", "2_Dense"), ("Normalize", "3_Normalize"), cls_token=True, mean_tokens=True
    )
    | {"2_Dense/config.json": {"in_features": 40, "out_features": 12, "bias": True}},
    "older, in lower case": older(max_tokens=True)
    | {
        FIRST: None,
        "sentence_roberta_config.json": {"max_seq_length": 16, "do_lower_case": True},
    },
    "every mode without the prompt": older()
    | {
        "1_Pooling/config.json": {
            "embedding_dimension": 20,
            "pooling_mode": EVERY_MODE,
            "include_prompt": False,
        },
        OVERALL: {"prompts": {"query": "query: ", "x": "The passage"}, "default_prompt_name": "x"},
    },
    "the tokenizer's settings": {
        "modules.json": None,
        "tokenizer_config.json": lambda x: x | {"truncation_side": "left", "do_lower_case": True},
    },
    "a length for processing": {
        FIRST: lambda x: x | {"processing_kwargs": {"text": {"max_length": 7}}}
    },
}


def changed(changes, parent):
    folder = Path(shutil.copytree(FOLDER / "model", parent / "model"))
    for name, value in changes.items():
        path = folder / name
        if value is None:
            path.unlink()
        else:
            path.write_text(
                json.dumps(value(json.loads(path.read_text())) if callable(value) else value)
            )
    return folder
