"""Records what Transformers and llama.cpp make of the tokenizers in tokenizer_cases.py.

It needs the `bench` extra. Run it from anywhere: python tests/models/make_tokenizer_answers.py
"""

import json
import tempfile
from pathlib import Path

import llama_cpp
import tokenizer_cases as cases
import transformers


def from_transformers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = [tokenizer.encode(text) for text in cases.TEXTS]
    return {
        "tokens": tokens,
        "literal": [tokenizer.encode(text, split_special_tokens=True) for text in cases.TEXTS],
        "decoded": [tokenizer.decode(row, skip_special_tokens=True) for row in tokens],
        "chats": [
            tokenizer.apply_chat_template(
                messages, return_dict=False, **{"add_generation_prompt": True, **options}
            )
            for messages, options in cases.CONVERSATIONS
        ],
    }


def from_llama_cpp(path, name):
    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    vocabulary = llama_cpp.llama_model_get_vocab(model.model)
    texts, typed = [text.encode() for text in cases.gguf_texts(name)], cases.GGUFS[name][1]
    return {
        "tokens": [model.tokenize(text, special=True) for text in texts],
        "literal": [model.tokenize(text, special=False) for text in texts],
        "decoded": [model.detokenize([token]).decode() for token in range(len(typed))],
        "stops": [t for t in range(model.n_vocab()) if llama_cpp.llama_vocab_is_eog(vocabulary, t)],
    }


if __name__ == "__main__":
    answers = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, files in cases.FOLDERS.items():
            answers[name] = from_transformers(cases.write_folder(Path(scratch, name), files))
        for name in cases.GGUFS:
            answers[name] = from_llama_cpp(cases.write_gguf(Path(scratch, name), name), name)
    rows = (f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in answers.items())
    cases.ANSWERS.write_text("{\n" + ",\n".join(rows) + "\n}\n")
