"""Tokenizers as people's files have them. make_tokenizer_answers.py records the peers' tokens."""

import json
from pathlib import Path

import gguf

ANSWERS = Path(__file__).parent / "tokenizer_answers.json"
ALPHABET = [chr(c) for c in (*range(33, 127), *range(161, 173), *range(174, 324))]
FALLBACK = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES = ["▁", "h", "i", "hi", "▁hi", "▁▁"]
TEXTS = ["hi <s> hi</s>hi", " hi  <x> <y> 猫<pad>", "<|endoftext|>"]
CHAT = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
TOOL = {"type": "function", "function": {"name": "clock", "parameters": {"é": 1}}}
CALL = {"role": "assistant", "content": None, "tool_calls": [TOOL], "reasoning": "so"}
CONVERSATIONS = [
    ([{"role": "user", "content": "hi"}], {}),
    ([{"role": "user", "content": "hi"}, CALL], {"tools": [TOOL], "add_generation_prompt": False}),
]


def flags(content, **changes):
    usual = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"content": content, **usual, "special": True, **changes}


def byte_level(*special):
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 256 + i, **flags(text)} for i, text in enumerate(special)],
        "pre_tokenizer": step | {"use_regex": True},
        "decoder": step | {"use_regex": True},
        "model": {"type": "BPE", "vocab": {c: i for i, c in enumerate(ALPHABET)}, "merges": []},
    }


def sentencepiece():
    tokens = ["<unk>", "<s>", "</s>", *FALLBACK, *PIECES]
    marking = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    unmarking = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, **flags(text)} for i, text in enumerate(tokens[:3])],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, marking],
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [unmarking, {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        },
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": ["h i", "▁ hi", "▁ ▁"],
            "byte_fallback": True,
            "unk_token": "<unk>",
        },
    }


def folder(definition, files=(), **settings):
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT}
    return {"tokenizer.json": definition, "tokenizer_config.json": usual | settings, **dict(files)}


def llama(model_type="llama", **settings):
    config = {"config.json": {"model_type": model_type}}
    return folder(sentencepiece(), config, tokenizer_class="LlamaTokenizerFast", **settings)


ENDS = byte_level("<s>", "</s>")
OLDER_MAP = {"bos_token": "<s>", "eos_token": flags("</s>"), "additional_special_tokens": ["<x>"]}
FOLDERS = {
    "the older map wins": folder(ENDS, {"special_tokens_map.json": OLDER_MAP}, bos_token="</s>"),
    "the table of added tokens replaces the older map": folder(
        ENDS,
        {"special_tokens_map.json": OLDER_MAP, "added_tokens.json": {"<pad>": 258}},
        added_tokens_decoder={
            "256": flags("<s>", lstrip=True, rstrip=True),
            "259": flags("<y>", special=False),
            "258": flags("<x>"),
        },
        eos_token="</s>",
    ),
    "the older list of added tokens": folder(
        ENDS, {"added_tokens.json": {"<y>": 259, "<x>": 258}}, eos_token="<x>"
    ),
    "named tokens that the definition lacks": folder(
        byte_level(),
        pad_token="<pad>",
        eos_token={"__type": "AddedToken", **flags("</s>")},
        bos_token="<s>",
        additional_special_tokens=["<y>", "<x>"],
    ),
    "tokens with names of their own": folder(
        ENDS,
        image_token="<x>",
        extra_special_tokens={"sound_token": "<y>"},
        chat_template="{{ image_token }}{{ sound_token }}",
    ),
    "special tokens that are split": folder(ENDS, split_special_tokens=True, bos_token="<s>"),
    "the class's own tokens": folder(byte_level("<|endoftext|>"), tokenizer_class="Qwen2Tokenizer"),
    "llama's class": llama(),
    "llama's class, legacy": llama(legacy=True),
    "llama's class, with no space": llama(add_prefix_space=False),
    "llama's class, for mistral": llama("mistral", bos_token="<s>", eos_token="</s>"),
    "a template's variables": folder(
        ENDS,
        chat_template=(
            "{{ tools is none }} {{ documents is none }} {{ tools | tojson(true) }} "
            "{{ add_generation_prompt }}{% for m in messages %} {{ m | tojson(sort_keys=true) }}"
            "{% endfor %}"
        ),
    ),
    "named templates": folder(
        ENDS,
        chat_template=[{"name": "tool_use", "template": "t"}, {"name": "default", "template": "d"}],
    ),
    "templates in files": folder(
        ENDS, {"chat_template.jinja": "d\n", "additional_chat_templates/tool_use.jinja": "t"}
    ),
}


def write_folder(path, files):
    for name, value in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(value if isinstance(value, str) else json.dumps(value), "utf-8")
    return path


# A token of each type, and those that llama.cpp knows by their text whatever their type.
TYPED = {
    "<odd>": 0,
    "<unk>": 2,
    "<s>": 3,
    "</s>": 3,
    "<ctl>": 3,
    "<é▁t>": 4,
    "[PAD9]": 5,
    "zz": 5,
    "<|im_end|>": 1,
    "<|eot_id|>": 4,
    "<end_of_turn>": 5,
    "<|end|>": 3,
    "<|file_sep|>": 4,
    "<|fim_prefix|>": 4,
    "<|fim_pad|>": 1,
    "<|channel|>": 3,
}
GGUFS = {
    "byte-level": ("gpt2", TYPED | {"<0x41>": 6}, "tiny"),
    "sentencepiece": ("llama", TYPED, "tiny"),
    "channels": ("gpt2", TYPED | {"<|return|>": 3, "<|call|>": 1}, "tiny"),
    "phi-3": ("llama", TYPED | {"<|endoftext|>": 3}, "Phi-3 tiny"),
}


def gguf_texts(name):
    return [f"hi {token} hi" for token in GGUFS[name][1]]


def write_gguf(path, name):
    """The typed tokens come first."""
    model, typed, title = GGUFS[name]
    plain = dict.fromkeys(ALPHABET, 1)
    if model == "llama":
        plain = dict.fromkeys(FALLBACK, 6) | dict.fromkeys([*PIECES, "z"], 1)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(title)
    writer.add_tokenizer_model(model)
    writer.add_tokenizer_pre("qwen2" if model == "gpt2" else "default")
    writer.add_token_list([*typed, *plain])
    writer.add_token_types([*typed.values(), *plain.values()])
    writer.add_token_scores([-float(i) for i in range(len(typed) + len(plain))])
    writer.add_token_merges(["z z"])
    writer.add_unk_token_id(1)
    writer.add_bos_token_id(2)
    writer.add_eos_token_id(3)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
