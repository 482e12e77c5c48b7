"""The one decoder of saved format 1, which recorded no family.

It could mix the options of six families freely. Such settings become the config
of a family that has them all. If none has, the model keeps this family, and cannot be exported.
The keys are spelt out, so that renaming a field cannot change the format.
"""

import contextlib
import math
from typing import Any

from portakern._checkpoints.saved.manifest import record
from portakern._checkpoints.settings import Settings
from portakern._ops.gated_mlp import ACTIVATIONS
from portakern._ops.rope_scaling import Scaling
from portakern.models._blocks.decoder import Decoder
from portakern.models._blocks.settings import (
    ACTIVATION_NAMES,
    MOST_LAYERS,
    ORIGINAL,
    DecoderSettings,
    Experts,
    Layer,
)
from portakern.models._blocks.weights import decoder_weights
from portakern.models._family import Config, Family
from portakern.models._registry import family_named

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe")
_COUNTS = (
    *("vocabulary_size", "context_length", "features", "hidden_features"),
    *("heads", "key_heads", "head_dim"),
)
_FLAGS = ("query_key_value_bias", "out_bias", "mlp_bias", "query_key_norm", "tied_embeddings")
_EXPERT_COUNTS = ("count", "top_k", "hidden_features")


def as_config(settings: DecoderSettings) -> dict[str, Any]:
    """A config.json that gives just these settings."""
    for model_type in _MODEL_TYPES:
        config = _in_transformers_words(settings, model_type)
        with contextlib.suppress(ValueError):
            if family_named(model_type).settings(Config(None, config)) == settings:
                return config
    return _describe(settings) | {"model_type": FAMILY.model_type}


def _in_transformers_words(settings: DecoderSettings, model_type: str) -> dict[str, Any]:
    layers, rope, context = settings.layers, dict(settings.rope or {}), settings.context_length
    if rope["rope_type"] == "linear" and ORIGINAL not in rope:
        context = min(context, math.ceil(context / max(rope["factor"], 1)))
    config = {
        "model_type": model_type,
        "vocab_size": settings.vocabulary_size,
        "max_position_embeddings": context,
        "eos_token_id": list(settings.stop_tokens) or None,
        "hidden_size": settings.features,
        "intermediate_size": settings.hidden_features,
        "num_hidden_layers": len(layers),
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.key_heads,
        "head_dim": settings.head_dim,
        "hidden_act": next(
            k for k, ours in ACTIVATION_NAMES.items() if ours == settings.activation
        ),
        "rms_norm_eps": settings.epsilon,
        "rope_parameters": rope,
        "attention_bias": settings.out_bias,
        "mlp_bias": settings.mlp_bias,
        "tie_word_embeddings": settings.tied_embeddings,
        "sliding_window": next((layer.window for layer in layers if layer.window), None),
    }
    if config["sliding_window"]:
        config["use_sliding_window"] = True
        if model_type.startswith("qwen") or not all(layer.window for layer in layers):
            config["layer_types"] = [
                "sliding_attention" if layer.window else "full_attention" for layer in layers
            ]
    if experts := next((layer.experts for layer in layers if layer.experts), None):
        config |= {
            "num_local_experts": experts.count,
            "num_experts_per_tok": experts.top_k,
            "moe_intermediate_size": experts.hidden_features,
            "norm_topk_prob": experts.normalize_weights,
            "mlp_only_layers": [index for index, x in enumerate(layers) if not x.experts],
        }
    return config


def _describe(config: DecoderSettings) -> dict[str, Any]:
    def experts(of: Experts | None) -> dict[str, Any] | None:
        keys = (*_EXPERT_COUNTS, "normalize_weights")
        return None if of is None else {key: getattr(of, key) for key in keys}

    plain = (*_COUNTS, *_FLAGS, "stop_tokens", "activation", "epsilon")
    return {key: getattr(config, key) for key in plain} | {
        "rope": dict(config.rope or {}),
        "layers": [{"window": x.window, "experts": experts(x.experts)} for x in config.layers],
    }


def read(config: Config) -> DecoderSettings:
    path, value = config.path, {k: x for k, x in config.values.items() if k != "model_type"}
    keys = (*_COUNTS, *_FLAGS, "stop_tokens", "activation", "epsilon", "rope", "layers")
    settings = record(path, value, keys, "model")
    fields: dict[str, Any] = {key: settings.count(key) for key in _COUNTS}
    fields |= {key: settings.flag(key) for key in _FLAGS}
    if fields["heads"] % fields["key_heads"] or fields["head_dim"] % 2:
        raise settings.error("key_heads must divide heads, and head_dim must be even.")
    try:
        rope = Scaling(settings.get("rope"))
    except (ValueError, OverflowError) as error:
        raise settings.error(f"rope is not supported: {error}") from None
    Settings(path, dict(rope)).number("rope_theta", 0, above=1)
    layers = settings.get("layers")
    if not isinstance(layers, list) or not 0 < len(layers) <= MOST_LAYERS:
        raise settings.error(f"layers must be a list of 1 to {MOST_LAYERS}.")
    return DecoderSettings(
        stop_tokens=settings.integers("stop_tokens"),
        activation=settings.one_of("activation", None, ACTIVATIONS),
        epsilon=settings.number("epsilon", 0, above=0),
        rope=rope,
        layers=tuple(_layer(path, layer) for layer in layers),
        **fields,
    )


def _layer(path: Any, value: Any) -> Layer:
    layer = record(path, value, ("window", "experts"), "a layer")
    window = None if layer.get("window") is None else layer.count("window")
    if layer.get("experts") is None:
        return Layer(window, None)
    experts = record(path, layer.get("experts"), (*_EXPERT_COUNTS, "normalize_weights"), "experts")
    count, top_k, hidden_features = map(experts.count, _EXPERT_COUNTS)
    if top_k > count:
        raise experts.error(f"top_k, {top_k}, is more than the {count} experts.")
    return Layer(window, Experts(count, top_k, hidden_features, experts.flag("normalize_weights")))


FAMILY = Family("_version_1", ["none"], read, Decoder, decoder_weights())
