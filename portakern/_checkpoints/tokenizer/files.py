"""Gathers the files that Transformers makes a tokenizer from, and keeps them for `save`."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from portakern._checkpoints import sentence
from portakern._checkpoints.gguf import vocabulary
from portakern._checkpoints.gguf.container import is_gguf, open_container
from portakern._checkpoints.hub import WEIGHTS
from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import (
    Source,
    out_of_reach,
    parse_json,
    read_bytes,
    read_json,
    read_text,
    refuse_revision,
)

DEFINITION, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
# What `added_tokens_decoder` in the settings has replaced.
SPECIAL_MAP, ADDED = "special_tokens_map.json", "added_tokens.json"
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_EVERY_FILE = (
    *(DEFINITION, SETTINGS, TEMPLATE, SPECIAL_MAP, ADDED, _TOOL_TEMPLATE),
    *("vocab.txt", "vocab.json", "merges.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
MOST_DEFINITION_ITEMS = 8_000_000
_BERTS_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def _contents(source: str | os.PathLike[str], revision: str | None = None) -> dict[str, bytes]:
    """Files that we cannot read are taken as they are, for a program or a person who can."""
    try:
        texts, doubt = read_in_part(source, revision)
    except ValueError:
        if is_gguf(source):
            raise
        texts, doubt = {}, None
    if doubt:
        raise ConnectionError(doubt)
    if texts or is_gguf(source):
        return {name: text.encode() for name, text in texts.items()}
    folder = Source(source, revision)
    paths = {name: folder.find_optional(name, beside=WEIGHTS) for name in _EVERY_FILE}
    return {name: read_bytes(path) for name, path in paths.items() if path}


def read_in_part(
    source: str | os.PathLike[str], revision: str | None
) -> tuple[dict[str, str], str | None]:
    """Each file's text by its name, and why a chat template may be missing.

    The texts can stand in one folder. There are none if the model has no tokenizer.
    """
    if is_gguf(source):
        refuse_revision(source, revision)
        with contextlib.ExitStack() as files:
            return vocabulary.tokenizer_files(open_container(source, files)), None
    folder, texts, doubt = Source(source, revision), dict[str, str](), None

    def take(name: str, is_likely: bool = False) -> None:
        if path := folder.find_optional(name, beside=[DEFINITION], is_likely=is_likely):
            texts[name] = read_text(path)

    take(SETTINGS)
    settings = parsed(source, texts, SETTINGS).values
    take(TEMPLATE, is_likely="chat_template" not in settings)
    if TEMPLATE in texts:
        take(_TOOL_TEMPLATE)
    elif "chat_template" not in settings and folder.not_fetched(TEMPLATE):
        doubt = f"The chat template is not known: {out_of_reach([TEMPLATE])}"
    if "added_tokens_decoder" not in settings:
        take(SPECIAL_MAP)
        take(ADDED)
    is_llama = _has_llamas_class(folder, settings)
    lowers_case = sentence.lowers_case(folder, beside=DEFINITION)
    if (definition := folder.find(DEFINITION)) is None:
        return {}, None
    if missing := folder.not_fetched(SETTINGS):  # Whatever fetched it sought the older files too.
        raise ConnectionError(f"{source}: {out_of_reach(missing)}")
    texts[DEFINITION] = read_text(definition)
    if is_llama:
        texts[DEFINITION] = _with_llamas_spaces(texts[DEFINITION], definition, settings)
    if class_of(settings) in ("BertTokenizer", "None"):
        texts[DEFINITION] = _with_berts_case(texts[DEFINITION], definition, settings)
    if lowers_case:
        texts[DEFINITION] = in_lower_case(texts[DEFINITION], definition)
    if _TOOL_TEMPLATE in texts:
        named = {"default": texts.pop(TEMPLATE), "tool_use": texts.pop(_TOOL_TEMPLATE)}
        listed = [{"name": name, "template": text} for name, text in named.items()]
        texts[SETTINGS] = json.dumps(settings | {"chat_template": listed})
    return texts, doubt


def parsed(source: object, texts: Mapping[str, str], name: str) -> Settings:
    return Settings(f"{source}: {name}", parse_json(texts.get(name, "{}"), f"{source}: {name}"))


def class_of(settings: Mapping[str, Any]) -> str:
    return str(settings.get("tokenizer_class")).removesuffix("Fast")


def _has_llamas_class(folder: Source, settings: Mapping[str, Any]) -> bool:
    """For other types of model, Transformers overrules the class that the settings name."""
    if class_of(settings) != "LlamaTokenizer":
        return False
    config = folder.find_optional("config.json", beside=[DEFINITION])
    return config is None or read_json(config).get("model_type") == "llama"


def _with_llamas_spaces(text: str, name: object, settings: Mapping[str, Any]) -> str:
    """That class takes the spaces that it adds from the settings, whatever the definition says."""
    definition = parse_json(text, name, MOST_DEFINITION_ITEMS)
    if not Settings(str(name), definition).section("model").get("byte_fallback"):
        return text
    scheme = "always" if settings.get("legacy") else "first"
    adds_space = settings.get("add_prefix_space") is not False
    steps = vocabulary.sentencepiece_steps(scheme if adds_space else "never")
    return json.dumps(definition | steps, ensure_ascii=False)


def _with_berts_case(text: str, name: object, settings: Mapping[str, Any]) -> str:
    """That class takes its case and accents from the settings, whatever the definition says."""
    given = {ours: settings[key] for key, ours in _BERTS_KEYS.items() if key in settings}
    if not given:
        return text
    definition = parse_json(text, name, MOST_DEFINITION_ITEMS)
    normalizer = Settings(str(name), definition).section("normalizer").values
    if normalizer.get("type") != "BertNormalizer" or normalizer | given == normalizer:
        return text
    return json.dumps(definition | {"normalizer": normalizer | given}, ensure_ascii=False)


def in_lower_case(text: str, name: object) -> str:
    """The definition, made to put each text in lower case first."""
    definition = parse_json(text, name, MOST_DEFINITION_ITEMS)
    normalizer = Settings(str(name), definition).section("normalizer").values
    lower, steps = {"type": "Lowercase"}, normalizer.get("normalizers", [normalizer])
    if not isinstance(steps, list) or lower in steps:
        return text
    joined = {"type": "Sequence", "normalizers": [lower, *filter(None, steps)]}
    return json.dumps(definition | {"normalizer": joined}, ensure_ascii=False)


def length_limit(settings: Settings, key: str = "model_max_length") -> int | None:
    """Transformers writes a huge number where there is no limit."""
    is_limited = settings.number(key, 2**31, above=0) < 2**31
    return settings.count(key) if is_limited else None


@dataclasses.dataclass(frozen=True)
class Kept:
    """A loaded model's tokenizer, which outlasts its source.

    A commit on the hub cannot change, so its files are fetched only if they are wanted.
    """

    files: tuple[tuple[str, bytes], ...] = dataclasses.field(default=(), repr=False)
    commit: tuple[str, str | None] | None = None
    problem: str | None = None
    _fetched: dict[str, bytes] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, source: str | os.PathLike[str], revision: str | None = None) -> "Kept":
        if not is_gguf(source) and (repository := Source(source, revision).repository):
            return cls(commit=(repository.name, repository.revision))
        try:
            return cls(tuple(_contents(source).items()))
        except (OSError, ValueError) as error:  # The model is of use without it.
            return cls(problem=str(error))

    def contents(self) -> dict[str, bytes]:
        if self.problem:
            raise ValueError(self.problem)
        if self.commit and not self._fetched:
            self._fetched.update(_contents(*self.commit))
        return self._fetched | dict(self.files)
