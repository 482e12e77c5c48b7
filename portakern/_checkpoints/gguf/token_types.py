"""What each token of a GGUF vocabulary is, as llama.cpp decides it.

Files often mark a token wrongly, so llama.cpp knows some by their text, whatever their type.
"""

import dataclasses
import enum

from portakern._checkpoints.gguf.metadata import Metadata


class Kind(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5  # It prints nothing, and so does a token of any type that is not listed.
    BYTE = 6


def _deepseek(*words: str) -> str:
    bar, space = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{space.join(words)}{bar}>"


_ENDINGS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<|eot|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|ifm|im_end|>", "</s>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "[e~["),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", _deepseek("end", "of", "sentence")),
)
# The marks of filling in the middle of a file. Each is sought by its text unless a key names it.
_FILL_MARKS = {
    "fim_pre": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<PRE>", "▁<PRE>", "<|code_prefix|>"),
        *("<|prefix|>", _deepseek("fim", "begin")),
    ),
    "fim_suf": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<SUF>", "▁<SUF>", "<|code_suffix|>"),
        *("<|suffix|>", _deepseek("fim", "hole")),
    ),
    "fim_mid": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<MID>", "▁<MID>", "<|code_middle|>"),
        *("<|middle|>", _deepseek("fim", "end")),
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_OLDER_KEYS = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_STOPPING = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_ALWAYS_SHOWN = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    ids: dict[str, int]
    kinds: list[int]
    roles: dict[str, int]  # such as "bos" and "eos"
    stops: tuple[int, ...]


def read_vocabulary(settings: Metadata) -> Vocabulary:
    """`settings` are those under tokenizer.ggml. A file with no tokens may still name its stops."""
    stored = settings.strings("tokens") if "tokens" in settings else []
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(stored)]
    ids = {token: index for index, token in enumerate(tokens)}
    kinds = settings.numbers("token_type", len(tokens), Kind.NORMAL).tolist()
    roles = _roles(settings, len(tokens))
    for role, texts in _FILL_MARKS.items():
        if role not in roles and (found := [ids[text] for text in texts if text in ids]):
            roles[role], kinds[found[0]] = found[0], Kind.CONTROL

    endings = {text: ids[text] for text in _ENDINGS if text in ids}
    overruled = dict.fromkeys(endings, Kind.CONTROL) | dict.fromkeys(
        _ALWAYS_SHOWN, Kind.USER_DEFINED
    )
    # Where a reply has several channels, this only ends one of them.
    if {"<|call|>", "<|calls|>"} & ids.keys() and {"<|return|>", "<|flush|>"} & ids.keys():
        overruled["<|end|>"] = Kind.USER_DEFINED
    if "<|tool_response>" in ids:
        overruled["</s>"] = Kind.NORMAL
    for text in overruled.keys() & ids.keys():
        kinds[ids[text]] = overruled[text]

    stops = [*(roles[role] for role in _STOPPING if role in roles), *sorted(endings.values())]
    spared = {index for index in endings.values() if kinds[index] != Kind.CONTROL}
    return Vocabulary(
        tokens, ids, kinds, roles, tuple(dict.fromkeys(s for s in stops if s not in spared))
    )


def _roles(settings: Metadata, count: int) -> dict[str, int]:
    usual = _SENTENCEPIECE_IDS if settings.get("model") == "llama" else {}
    roles = {role: index for role, index in usual.items() if index < count}
    for role in ("bos", "unknown", "padding", *_STOPPING, *_OLDER_KEYS):
        for key in (f"{name}_token_id" for name in (role, _OLDER_KEYS.get(role, role))):
            index = settings.expect(key, -1, lambda value: type(value) is int, "a whole number")
            if 0 <= index < (count or 2**31):  # Some files mark an absent token with a huge id.
                roles[role] = index
    return roles
