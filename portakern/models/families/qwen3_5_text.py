"""Qwen3.5's language model: Qwen3-Next with a dense MLP, and its projections stored apart."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from portakern.models.extend import (
    LINEAR_HEADS,
    Config,
    Family,
    Stored,
    Weight,
    decoder_weights,
    in_layer,
)
from portakern.models.families import qwen3_next
from portakern.models.families.qwen3_next import Settings, channels_of

_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_key_value_heads": 4,
}


def read(config: Config) -> Settings:
    return read_text(config.under(_DEFAULTS, {"num_experts": 0}))


def read_text(config: Config) -> Settings:
    """RoPE has a section for each axis of an image, but all of them turn alike for text."""
    without_sections = {
        key: {name: x for name, x in section.items() if not name.startswith("mrope_")}
        for key in ("rope_parameters", "rope_scaling")
        if (section := config.section(key).values)
    }
    return qwen3_next.read(config.under({"vocab_size": 248320}, without_sections))


def _by_key_head(settings: Settings, size: int = 1) -> np.ndarray:
    """Where llama.cpp puts the value heads' rows: each key head's first, then each one's second."""
    stored = np.arange(settings.linear_heads * size).reshape(-1, settings.linear_key_heads, size)
    return stored.swapaxes(0, 1).reshape(-1)


def _values(settings: Settings) -> np.ndarray:
    return _by_key_head(settings, settings.linear_value_dim)


def _after_the_keys(settings: Settings) -> np.ndarray:
    return sum(settings.channels[:2]) + _values(settings)


def _after_the_values(settings: Settings) -> np.ndarray:
    return sum(settings.channels) + _values(settings)


def _after_beta(settings: Settings) -> np.ndarray:
    return settings.linear_heads + _by_key_head(settings)


def _channels(settings: Settings) -> np.ndarray:
    return np.concatenate([np.arange(sum(settings.channels[:2])), _after_the_keys(settings)])


def _weights() -> Iterator[Weight]:
    usual = {row.path.removeprefix("layers.*.attention."): row for row in qwen3_next.FAMILY.weights}

    def moved(name: str, **order: Any) -> Weight:
        (form,) = usual[name].forms("gguf")
        return dataclasses.replace(usual[name], gguf=dataclasses.replace(form, **order))

    yield from qwen3_next.FAMILY.weights
    yield moved("convolution", rows=_channels)
    yield moved("log_rate", rows=_by_key_head)
    yield moved("decay_bias", rows=_by_key_head)
    yield moved("to_out", inputs=_values)
    # Newer converters join the gate to the first three, and beta to the decay.
    for index, name in enumerate(("query", "key", "value")):
        theirs = Stored("linear_attn.in_proj_qkv", rows=channels_of(index))
        rows = _after_the_keys if name == "value" else channels_of(index)
        gguf = [Stored(fused, rows=rows) for fused in ("attn_qkv", "attn_qkv_gate")]
        yield in_layer(f"attention.to_{name}", theirs, gguf, (None, LINEAR_HEADS))
    gguf = [Stored("attn_gate", rows=_values), Stored("attn_qkv_gate", rows=_after_the_values)]
    yield in_layer("attention.to_gate", "linear_attn.in_proj_z", gguf, (None, LINEAR_HEADS))
    for name, letter, alone, rows in (
        ("beta", "b", "ssm_beta", _by_key_head),
        ("decay", "a", "ssm_alpha", _after_beta),
    ):
        gguf = [Stored(alone, rows=_by_key_head), Stored("ssm_beta_alpha", rows=rows)]
        forms = f"linear_attn.in_proj_{letter}", gguf
        yield in_layer(f"attention.to_{name}", *forms, (None, LINEAR_HEADS), quantize=False)


FAMILY = Family(
    "qwen3_5_text",
    ["Qwen3_5ForCausalLM"],
    read,
    qwen3_next.module,
    decoder_weights(*_weights()),
    gguf={"qwen35": qwen3_next.from_gguf},
    prefixes=("model", "language_model"),
    ignored=rf"^(model\.)?visual\.|{qwen3_next.FAMILY.ignored}",
)
