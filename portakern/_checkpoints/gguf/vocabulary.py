"""Rewrites a GGUF file's tokenizer as the files that Transformers keeps one in."""

import json
from typing import Any, NamedTuple

import numpy as np

from portakern._checkpoints.gguf.container import Container
from portakern._checkpoints.gguf.metadata import Metadata

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_LONGEST_PIECE = 512  # SentencePiece's own limit
# A file names one end token, but chat models stop at these too.
_ENDINGS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>")

_BLANKS = r"\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_BLANKS}"
_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_REST = rf"{_SIGNS}[\r\n]*|\s*[\r\n]+|{_BLANKS}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|\s*[\r\n]+|"
    + _BLANKS
)


class _Splitter(NamedTuple):
    """How text is cut into words, each pattern cutting the pieces that the last one left."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is not merged from its bytes
    adds_start: bool = False


_SPLITTERS = {
    name: splitter
    for names, splitter in (
        (("llama-bpe", "llama3", "llama-v3", "falcon3"), _Splitter((_LLAMA3,), True, True)),
        (("smaug-bpe", "dbrx"), _Splitter((_LLAMA3,))),
        (("qwen2", "deepseek-r1-qwen"), _Splitter((rf"{_WORDS}|\p{{N}}|{_REST}",))),
        (("smollm", "starcoder", "refact"), _Splitter((r"\p{N}", _GPT2))),
        (("gpt-2", "olmo"), _Splitter((_GPT2,))),
        (("tekken",), _Splitter((_TEKKEN,), True, True)),
    )
    for name in names
}


def stop_tokens(container: Container) -> tuple[int, ...]:
    settings = Metadata(container, "tokenizer.ggml")
    keys = (f"{name}_token_id" for name in ("eos", "eot", "eom"))
    named = [settings.count(key, least=0) for key in keys if key in settings]
    if "token_type" in settings:
        tokens = settings.strings("tokens")
        controls = np.flatnonzero(settings.numbers("token_type", len(tokens)) == _CONTROL)
        named += [int(index) for index in controls if tokens[index] in _ENDINGS]
    return tuple(dict.fromkeys(named))


def tokenizer_files(container: Container) -> dict[str, str]:
    """Each file's text by its name; none if the file has no tokenizer."""
    settings = Metadata(container, "tokenizer.ggml")
    if settings.text("model", "none") in ("none", "no_vocab"):
        return {}
    describe = _MODELS[settings.one_of("model", None, _MODELS)]
    tokens = settings.strings("tokens")
    kinds = settings.numbers("token_type", len(tokens), _NORMAL).tolist()
    ids = {token: index for index, token in enumerate(tokens)}
    definition, adds_start = describe(settings, ids, kinds)

    usual = {"unknown": 0, "bos": 1, "eos": 2} if describe is _sentencepiece else {}
    special = {}
    for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        if (key := f"{theirs}_token_id") in settings or theirs in usual:
            index = settings.count(key, usual.get(theirs), least=0)
            if index < len(tokens):  # Some files mark an absent token with a huge id.
                special[f"{ours}_token"] = tokens[index]
    start = special.get("bos_token") if settings.flag("add_bos_token", adds_start) else None
    end = special.get("eos_token") if settings.flag("add_eos_token", False) else None

    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": index, "content": token, "special": kinds[index] != _USER_DEFINED, **plain}
        for token, index in ids.items()
        if token and kinds[index] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    definition |= {"version": "1.0", "added_tokens": added}
    definition["post_processor"] = _surrounding(start, end, ids)
    files = {
        "tokenizer.json": json.dumps(definition, ensure_ascii=False),
        "tokenizer_config.json": json.dumps(special, ensure_ascii=False),
    }
    if template := Metadata(container, "tokenizer").text("chat_template", ""):
        files["chat_template.jinja"] = template
    return files


def _byte_level(settings: Metadata, ids: dict[str, int], kinds: list[int]) -> tuple[Any, bool]:
    splitter = _SPLITTERS[settings.one_of("pre", None, _SPLITTERS)]
    merges = []
    for merge in settings.strings("merges"):
        left, _, right = merge.partition(" ")
        # A merge that cannot apply is harmless in llama.cpp, and an error in `tokenizers`.
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitter.patterns
    ]
    as_bytes: dict[str, Any] = {"type": "ByteLevel"}
    as_bytes |= dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    model = {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": splitter.whole_words}
    steps = {"type": "Sequence", "pretokenizers": [*splits, as_bytes]}
    return {"model": model, "pre_tokenizer": steps, "decoder": as_bytes}, splitter.adds_start


def _sentencepiece(settings: Metadata, ids: dict[str, int], kinds: list[int]) -> tuple[Any, bool]:
    """It joins the neighbours that make the best-scored piece, which is BPE in that order."""
    scores = settings.numbers("scores", len(kinds), 0).tolist()
    pieces = {token: index for token, index in ids.items() if kinds[index] == _NORMAL}
    if any(len(piece) > _LONGEST_PIECE for piece in pieces):
        raise settings.error(f"tokens must be at most {_LONGEST_PIECE} characters each.")
    merges = [
        (piece[:cut], piece[cut:])
        # Among equal scores the leftmost pair goes first, so a run grows from its left end.
        for piece in sorted(pieces, key=lambda piece: (-scores[pieces[piece]], -len(piece)))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    unknown = next((token for token, index in ids.items() if kinds[index] == _UNKNOWN), None)
    model = {"type": "BPE", "vocab": ids, "merges": merges, "unk_token": unknown}
    normalizers: list[Any] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if settings.flag("add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": model | {"byte_fallback": True, "fuse_unk": True},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }, True


_MODELS = {"gpt2": _byte_level, "llama": _sentencepiece}


def _surrounding(start: str | None, end: str | None, ids: dict[str, int]) -> Any:
    def marker(token: str | None) -> list[Any]:
        return [] if token is None else [{"SpecialToken": {"id": token, "type_id": 0}}]

    def text(name: str) -> list[Any]:
        return [*marker(start), {"Sequence": {"id": name, "type_id": 0}}, *marker(end)]

    used = [token for token in (start, end) if token is not None]
    return {
        "type": "TemplateProcessing",
        "single": text("A"),
        "pair": text("A") + text("B"),
        "special_tokens": {t: {"id": t, "ids": [ids[t]], "tokens": [t]} for t in used},
    }
