"""The tokens that a tokenizer's side files name or add, with Transformers' precedence."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from portakern._checkpoints.settings import Settings
from portakern._checkpoints.tokenizer import files

FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END = "<|endoftext|>"
# What each of Transformers' classes assumes where the files are silent.
_USUAL = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END),
}

Token = dict[str, Any]  # its content, and its FLAGS


@dataclasses.dataclass(frozen=True)
class SideTokens:
    named: dict[str, str]  # such as bos_token, for the chat template
    overriding: list[Token]  # these take the place of the definition's own
    additional: list[Token]  # these count only where the definition lacks them


def read(source: object, texts: Mapping[str, str], settings: Settings) -> SideTokens:
    values = _USUAL.get(files.class_of(settings.values), {}) | settings.values
    extra = values.get("extra_special_tokens") or values.get("additional_special_tokens") or []
    older, plain = {}, []
    if "added_tokens_decoder" not in values:
        older = files.parsed(source, texts, files.SPECIAL_MAP).values
        plain = _by_id(files.parsed(source, texts, files.ADDED), swapped=True)
    more = older.get("extra_special_tokens") or (
        not extra and older.get("additional_special_tokens")
    )
    values |= older
    listed: list[Any] = []
    for group in filter(None, (extra, more)):
        if isinstance(group, dict):
            values |= group
        listed += group.values() if isinstance(group, dict) else _as_list(group)
    names = [key for key in values if key.endswith("_token") or values[key] in listed]
    named = {
        key: _token(settings, values[key], special=True)
        for key in sorted(names, key=_place)
        if values[key] and isinstance(values[key], str | dict)
    }
    specials = [*named.values(), *(_token(settings, each, special=True) for each in listed)]
    contents = {token["content"] for token in specials}
    added = [_token(settings, each, special=each in contents) for each in plain]
    overriding = [
        _token(settings, each) for each in _by_id(settings.section("added_tokens_decoder"))
    ]
    for token in overriding:
        token["special"] |= any(token["content"] == each["content"] for each in named.values())
    return SideTokens(
        {k: token["content"] for k, token in named.items()}, overriding, added + specials
    )


def _place(key: str) -> int:
    """A token that the vocabulary lacks gets the next id, so the order matters."""
    order = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    return order.index(key) if key in order else len(order)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _by_id(table: Settings, *, swapped: bool = False) -> list[Any]:
    pairs = [pair[::-1] if swapped else pair for pair in table.values.items()]
    try:
        return [token for _, token in sorted(pairs, key=lambda pair: int(pair[0]))]
    except (TypeError, ValueError, OverflowError):
        raise table.error("each token must have a whole number as its id.") from None


def _token(settings: Settings, value: Any, *, special: bool = False) -> Token:
    given = value if isinstance(value, dict) else {"content": value}
    if not isinstance(given.get("content"), str):
        raise settings.error(f"a token must be text, or have a content; got {value!r:.200}.")
    special = special or bool(given.get("special"))
    flags = {flag: bool(given.get(flag, flag == "normalized" and not special)) for flag in FLAGS}
    return {"content": given["content"], **flags, "special": special}
