"""Gemma 3: Gemma 2 with norms on queries and keys, and a RoPE for each type of layer."""

import dataclasses
from typing import Any

from portakern.models.extend import Config, Family, GgufFile, Scaling, read_layers, read_rope
from portakern.models.families import gemma2

_DEFAULTS = gemma2.DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def read(config: Config) -> gemma2.Settings:
    config = config.under(_DEFAULTS)
    period = config.count("sliding_window_pattern", 6)
    local = _rope(config, _SLIDING, config.number("rope_local_base_freq", 1e4, above=1), {})
    scaling = config.section("rope_scaling").values
    rope = _rope(config, _FULL, config.number("rope_theta", 1e6, above=1), scaling)
    layers = tuple(
        dataclasses.replace(layer, rope=local) if layer.window else layer
        for layer in read_layers(config, slides=lambda index: (index + 1) % period != 0)
    )
    # Its scaled RoPE is already counted in this.
    context = config.count("max_position_embeddings")
    return gemma2.read_gemma(config, layers, rope=rope, query_key_norm=True, context_length=context)


def _rope(config: Config, kind: str, base: float, scaling: dict[str, Any]) -> Scaling:
    by_kind = config.section("rope_parameters")
    if by_kind.values.keys() - {_FULL, _SLIDING}:
        raise config.error(f"rope_parameters must have only the keys {_FULL} and {_SLIDING}.")
    given = (by_kind.section(kind).values or {"rope_type": "default"}) | scaling
    flat = {"rope_parameters": given, "rope_scaling": None, "rope_theta": base}
    return read_rope(config.under({}, flat))


def from_gguf(file: GgufFile) -> dict[str, Any]:
    settings = file.settings
    local = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 1e4, 1)}
    settings.values.pop("rope.freq_base_swa", None)
    config = gemma2.gemma_from_gguf(file, layers_of_27b=62)
    return config | {
        "rope_parameters": {_FULL: config["rope_parameters"], _SLIDING: local},
        "sliding_window": settings.count("attention.sliding_window", 0, least=0) or None,
        "sliding_window_pattern": settings.count("attention.sliding_window_pattern", 6),
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
    }


FAMILY = Family(
    "gemma3_text",
    ["Gemma3ForCausalLM"],
    read,
    gemma2.Gemma,
    gemma2.WEIGHTS,
    gguf={"gemma3": from_gguf},
)
