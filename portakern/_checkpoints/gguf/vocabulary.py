"""Rewrites a GGUF file's tokenizer as the files that Transformers keeps one in."""

import json
import re
from typing import Any, NamedTuple

from portakern._checkpoints.gguf.container import Container
from portakern._checkpoints.gguf.metadata import Metadata
from portakern._checkpoints.gguf.token_types import Kind, Vocabulary, read_vocabulary

# A key of portakern's own in the settings: for a token, the tokens of the bytes that it prints.
# Where it stands, the definition has the last word on which tokens are special.
SHOWN_AS = "tokens_shown_as"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_LONGEST_PIECE = 512  # SentencePiece's own limit
_ADDED = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")

_BLANKS = r"\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_BLANKS}"
_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_REST = rf"{_SIGNS}[\r\n]*|\s*[\r\n]+|{_BLANKS}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}"
_QWEN35 = (
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}|"
    rf" ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_BLANKS}"
)
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|\s*[\r\n]+|"
    + _BLANKS
)
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_GPT_4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}|\p{{N}}{{1,3}}|"
    rf"{_SIGNS}[\r\n/]*|\s*[\r\n]+|{_BLANKS}"
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    rf"\s*[\r\n]+|{_BLANKS}",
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
        (("qwen35",), _Splitter((_QWEN35,))),
        (("smollm", "starcoder", "refact"), _Splitter((r"\p{N}", _GPT2))),
        (("gpt-2", "olmo"), _Splitter((_GPT2,))),
        (("gpt-4o",), _Splitter((_GPT_4O,))),
        (("deepseek-v3",), _Splitter(_DEEPSEEK_V3)),
        (("tekken",), _Splitter((_TEKKEN,), True, True)),
    )
    for name in names
}


def tokenizer_files(container: Container) -> dict[str, str]:
    """Each file's text by its name; none if the file has no tokenizer."""
    settings = Metadata(container, "tokenizer.ggml")
    if settings.text("model", "none") in ("none", "no_vocab"):
        return {}
    describe = _MODELS[settings.one_of("model", None, _MODELS)]
    settings.strings("tokens")
    vocabulary = read_vocabulary(settings)
    definition, adds_start = describe(settings, vocabulary)

    roles = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
    named = {
        f"{name}_token": vocabulary.tokens[vocabulary.roles[role]]
        for role, name in roles.items()
        if role in vocabulary.roles
    }
    start = named.get("bos_token") if settings.flag("add_bos_token", adds_start) else None
    end = named.get("eos_token") if settings.flag("add_eos_token", False) else None
    definition |= {"version": "1.0", "added_tokens": _added_tokens(container, vocabulary)}
    definition["post_processor"] = _surrounding(start, end, vocabulary.ids)

    general = Metadata(container, "tokenizer")
    keys = {"default": "chat_template", "tool_use": "chat_template.tool_use"}
    templates = [{"name": name, "template": general.text(key, "")} for name, key in keys.items()]
    others = {
        "chat_template": [each for each in templates if each["template"]],
        SHOWN_AS: _shown_as(vocabulary, is_byte_level=describe is _byte_level),
    }
    return {
        "tokenizer.json": json.dumps(definition, ensure_ascii=False),
        "tokenizer_config.json": json.dumps(named | others, ensure_ascii=False),
    }


def _added_tokens(container: Container, vocabulary: Vocabulary) -> list[dict[str, Any]]:
    """Those that are found in a text before it is cut into words."""
    name = str(Metadata(container, "general").get("name")).lower()
    eats_spaces = "phi-3" in name or "phi3" in name
    return [
        {"id": index, "content": token, "special": vocabulary.kinds[index] != Kind.USER_DEFINED}
        | dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        | {"rstrip": eats_spaces and token not in ("<unk>", "<s>", "<|endoftext|>")}
        for token, index in vocabulary.ids.items()
        if vocabulary.kinds[index] in _ADDED
    ]


def _shown_as(vocabulary: Vocabulary, *, is_byte_level: bool) -> dict[int, list[int]]:
    """The tokens that the definition's decoder would print otherwise than llama.cpp does."""
    names = byte_level_alphabet() if is_byte_level else [f"<0x{byte:02X}>" for byte in range(256)]
    shown = {}
    for index, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.kinds, strict=True)):
        if kind == Kind.USER_DEFINED and not token.isascii():
            text = token.encode()
        elif kind == Kind.BYTE and is_byte_level and (match := _BYTE_TOKEN.fullmatch(token)):
            text = bytes.fromhex(match[1])
        elif kind not in (*_ADDED, Kind.NORMAL, Kind.BYTE):
            text = b""
        else:
            continue
        if all(names[byte] in vocabulary.ids for byte in text):
            shown[index] = [vocabulary.ids[names[byte]] for byte in text]
    return shown


def byte_level_alphabet() -> list[str]:
    """The character that stands for each byte: itself if it is visible, or else one past 255."""
    spare = map(chr, range(256, 512))
    return [c if c.isprintable() and c != " " else next(spare) for c in map(chr, range(256))]


def _byte_level(settings: Metadata, vocabulary: Vocabulary) -> tuple[Any, bool]:
    splitter, ids = _SPLITTERS[settings.one_of("pre", None, _SPLITTERS)], vocabulary.ids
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
    definition = {"model": model, "pre_tokenizer": steps, "decoder": as_bytes}
    if settings.flag("normalizer.nfc"):
        definition["normalizer"] = {"type": "NFC"}
    return definition, splitter.adds_start


def _sentencepiece(settings: Metadata, vocabulary: Vocabulary) -> tuple[Any, bool]:
    """It joins the neighbours that make the best-scored piece, which is BPE in that order."""
    ids, kinds = vocabulary.ids, vocabulary.kinds
    scores = settings.numbers("scores", len(kinds), 0).tolist()
    pieces = {
        token: index for token, index in ids.items() if kinds[index] not in (*_ADDED, Kind.BYTE)
    }
    if any(len(piece) > _LONGEST_PIECE for piece in pieces):
        raise settings.error(f"tokens must be at most {_LONGEST_PIECE} characters each.")
    merges = [
        (piece[:cut], piece[cut:])
        # Among equal scores the leftmost pair goes first, so a run grows from its left end.
        for piece in sorted(pieces, key=lambda piece: (-scores[pieces[piece]], -len(piece)))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    unknown = next((token for token, index in ids.items() if kinds[index] == Kind.UNKNOWN), None)
    model: dict[str, Any] = {"type": "BPE", "vocab": ids, "merges": merges, "unk_token": unknown}
    scheme = "every piece" if settings.flag("add_space_prefix", True) else "never"
    if scheme != "never" and settings.get("metaspace.prepend_scheme") == "first":
        scheme = "first"
    model |= {"byte_fallback": True, "fuse_unk": True}
    return {"model": model, **sentencepiece_steps(scheme)}, True


def sentencepiece_steps(scheme: str) -> dict[str, Any]:
    """How spaces are marked, and where one is added before the pieces between special tokens.

    "every piece" adds one to each. "always" and "first" add one to each or to the first, unless it
    has one, and "never" adds none.
    """
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if scheme != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    steps: dict[str, Any] = {"normalizer": None, "pre_tokenizer": None}
    if scheme == "every piece":
        marking = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
        adding = {"type": "Prepend", "prepend": _SPACE}
        steps["normalizer"] = {"type": "Sequence", "normalizers": [adding, marking]}
    else:
        options = {"replacement": _SPACE, "prepend_scheme": scheme, "split": False}
        steps["pre_tokenizer"] = {"type": "Metaspace", **options}
    return steps | {"decoder": {"type": "Sequence", "decoders": decoders}}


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
