"""Records Transformers' greedy tokens under many a generation_config.json.

Each is written beside the weights of `fixtures/gpt2`, and is made from the tokens that they give
without it, so that it changes them.
It needs the `bench` extra: python tests/models/make_generation_answers.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

HERE = Path(__file__).parent
PROMPTS, COUNT = [[9, 30, 41, 9, 30, 41, 9, 30], [17]], 14


def greedy(settings, name="generation_config.json"):
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(HERE / "fixtures" / "gpt2", scratch, dirs_exist_ok=True)
        Path(scratch, "generation_config.json").unlink()
        path, settings = Path(scratch, name), {"eos_token_id": 2} | settings
        path.write_text(
            json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings)
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.float32)
    rows = (
        model.generate(torch.tensor([x]), max_new_tokens=COUNT, do_sample=False) for x in PROMPTS
    )
    return [row[0, len(prompt) :].tolist() for row, prompt in zip(rows, PROMPTS, strict=True)]


def cases():
    plain = long, short = greedy({})
    common = max(long, key=long.count)
    stop = {"eos_token_id": [common, short[1]]}
    each = {
        "repetition_penalty": {"repetition_penalty": 1.6},
        "encoder_repetition_penalty": {"encoder_repetition_penalty": 9.0},
        "no_repeat_ngram_size": {"no_repeat_ngram_size": 2},
        "no token twice": {"no_repeat_ngram_size": 1},
        "encoder_no_repeat_ngram_size": {
            "encoder_no_repeat_ngram_size": 2,
            "sequence_bias": [[[41], 9.0], [[9], 8.0]],
        },
        "sequence_bias": {
            "sequence_bias": [[[5], 1.5], [[30, long[0], 6], 9.0], [short[:2], -9.0]]
        },
        "bad_words_ids": {"bad_words_ids": [[short[0]], long[1:4], [5, 6]]},
        "a stop token is no bad word": {"bad_words_ids": [[common]]} | stop,
        "min_length": {"min_length": 12} | stop,
        "min_new_tokens": {"min_new_tokens": 7, "min_length": 20} | stop,
        "forced tokens": {"forced_bos_token_id": 5, "forced_eos_token_id": [8, 7]},
        "exponential_decay": {"exponential_decay_length_penalty": [2, 1.5], "eos_token_id": 11},
        "suppress_tokens": {"suppress_tokens": [common, 999], "begin_suppress_tokens": [short[0]]},
    }
    together = {
        "repetition_penalty": 1.3,
        "encoder_repetition_penalty": 1.2,
        "sequence_bias": [[[41], 2.0], [[41, 9], 3.0]],
        "no_repeat_ngram_size": 3,
        "encoder_no_repeat_ngram_size": 3,
        "bad_words_ids": [long[:2]],
        "min_new_tokens": 9,
        "forced_bos_token_id": 5,
        "forced_eos_token_id": 11,
        "remove_invalid_values": True,
        "exponential_decay_length_penalty": [10, 1.4],
        "suppress_tokens": [short[0]],
        "eos_token_id": 11,
        "do_sample": True,
        "temperature": 0.7,
        "renormalize_logits": True,
    }
    together["begin_suppress_tokens"] = [greedy(together)[1][1]]
    answers = {"none": {"settings": {}, "tokens": plain}}
    for name, settings in (each | {"together": together}).items():
        answers[name] = {"settings": settings, "tokens": greedy(settings)}
        without = {key: x for key, x in settings.items() if key == "eos_token_id"}
        assert (answers[name]["tokens"] == greedy(without)) == ("no bad word" in name), name
    assert greedy(together, "config.json") == answers["together"]["tokens"]
    return answers


if __name__ == "__main__":
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(x)}" for name, x in cases().items())
    text = f'{{"prompts": {PROMPTS}, "count": {COUNT}, "cases": {{\n{lines}\n}}}}\n'
    (HERE / "generation_answers.json").write_text(text)
