"""Reads the keys of generation_config.json that change Transformers' greedy tokens."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import out_of_reach
from portakern.models._blocks.decoder import Decoder
from portakern.models._family import Config
from portakern.models._processors import Processors

_FILE = "generation_config.json"
# What we cannot do, with the value that turns each off. Null does so too.
_REFUSED = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "return_timestamps": False,
    **dict.fromkeys(("dola_layers", "constraints", "force_words_ids", "watermarking_config")),
    **dict.fromkeys(("stop_strings", "max_time", "no_speech_threshold")),
}
_APPLIED = (
    *("repetition_penalty", "encoder_repetition_penalty", "sequence_bias", "bad_words_ids"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
    *("suppress_tokens", "begin_suppress_tokens", "remove_invalid_values"),
)
_KEYS = sorted((*_APPLIED, *_REFUSED, "cache_implementation"))


def read_generation(
    model: Decoder, overrides: Mapping[str, Any] | None
) -> tuple[Processors | None, float]:
    """The model's logits processors, if it has any, and its repetition penalty."""
    file = _settings(model, overrides)
    refused = {key: off for key, off in _REFUSED.items() if file.get(key) not in (None, [], off)}
    if file.get("top_k") in (0, 1):  # Contrastive search needs several candidates.
        refused.pop("penalty_alpha", None)
    if file.get("cache_implementation") == "quantized":
        refused["cache_implementation"] = None
    if refused:
        given = ", ".join(f"{key}={file.get(key)!r:.60}" for key in refused)
        raise file.error(
            f"{given} is not supported. To generate without it, take it out of the file or pass "
            f"generation_config={refused}."
        )
    processors = _processors(file, model._config.vocabulary_size, model._config.needs_features)
    penalty = file.number("repetition_penalty", 1, above=0)
    return None if processors == Processors() else processors, penalty


def sampling_defaults(model: Decoder) -> dict[str, float]:
    """As arguments of `Engine.add`. Transformers is greedy unless the file has `do_sample`."""
    file = _settings(model, {})
    is_greedy = not file.flag("do_sample") or file.get("temperature") == 0
    temperature = 0 if is_greedy else file.number("temperature", 1, above=0)
    filters = {key: file.get(key) for key in ("top_k", "top_p", "min_p")}
    return {"temperature": temperature} | {key: x for key, x in filters.items() if x and x != -1}


def _settings(model: Decoder, overrides: Mapping[str, Any] | None) -> Settings:
    """As in Transformers, config.json stands in for a file that is absent."""
    origin = model._origin
    config = Config("config.json", json.loads(origin.config), dict(origin.texts))
    file = config.file(_FILE) if _FILE in config.texts else config
    if overrides is None and _FILE in config.not_fetched:
        raise ConnectionError(
            f"{out_of_reach([_FILE])} Or pass generation_config={{}} to do without."
        )
    if overrides is None:
        return file
    if not isinstance(overrides, Mapping) or not overrides.keys() <= set(_KEYS):
        raise ValueError(
            f"generation_config must be a mapping with keys among {', '.join(_KEYS)}; got "
            f"{overrides!r:.200}."
        )
    return Settings(f"{file.path}, under generation_config", {**file.values, **overrides})


def _processors(file: Settings, vocabulary: int, is_speech: bool) -> Processors:
    def is_number(value: object) -> bool:
        return type(value) is int or (type(value) is float and not math.isnan(value))

    def is_tokens(value: object) -> bool:
        if not isinstance(value, list | tuple) or not value:
            return False
        return all(type(token) is int and 0 <= token < vocabulary for token in value)

    def is_pair(value: object, is_first: Callable[[object], bool]) -> bool:
        if not isinstance(value, list | tuple) or len(value) != 2:
            return False
        return is_first(value[0]) and is_number(value[1])

    def listed(key: str, is_item: Callable[[object], bool], meaning: str) -> list[Any]:
        def is_valid(value: object) -> bool:
            return isinstance(value, list) and all(map(is_item, value))

        return list(file.expect(key, [], is_valid, f"a list of {meaning} below {vocabulary}"))

    def forced(key: str) -> tuple[int, ...]:
        if (tokens := file.integers(key)) and not is_tokens(tokens):
            raise file.error(f"{key} must be from 0 to {vocabulary - 1}; got {list(tokens)}.")
        return tokens

    biases = listed("sequence_bias", lambda x: is_pair(x, is_tokens), "[tokens, bias], with tokens")
    decay = file.expect(
        "exponential_decay_length_penalty",
        None,
        lambda x: x is None or is_pair(x, is_number),
        "[start, factor]",
    )
    has_new = file.get("min_new_tokens") is not None  # It takes the place of min_length.
    # For a decoder alone, the "encoder's" tokens are the prompt. Speech has none.
    prompt = Settings(file.path, {}) if is_speech else file
    return Processors(
        sequence_bias=tuple({tuple(tokens): float(bias) for tokens, bias in biases}.items()),
        prompt_penalty=1 / prompt.number("encoder_repetition_penalty", 1, above=0),
        ngram_size=file.count("no_repeat_ngram_size", 0, least=0),
        prompt_ngram_size=prompt.count("encoder_no_repeat_ngram_size", 0, least=0),
        bad_words=tuple(map(tuple, listed("bad_words_ids", is_tokens, "lists of tokens"))),
        min_length=0 if has_new else file.count("min_length", 0, least=0),
        min_new_tokens=file.count("min_new_tokens", 0, least=0),
        forced_second=forced("forced_bos_token_id"),
        forced_last=forced("forced_eos_token_id"),
        remove_invalid=file.flag("remove_invalid_values"),
        stop_decay=None if decay is None else (decay[0], decay[1]),
        suppressed=file.integers("suppress_tokens"),
        suppressed_at_first=file.integers("begin_suppress_tokens"),
    )
