"""A saved model's config.json.

The keys are spelt out here, and not taken from `Config`, so that renaming a field cannot change the
format. A reader refuses a key that it does not know, so an addition is never silently ignored.
"""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from portakern._checkpoints.config import Config, Experts, Layer
from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import read_json
from portakern._ops.gated_mlp import ACTIVATIONS
from portakern._ops.rope_scaling import Scaling

NAME = "config.json"
_FORMAT, _VERSION = "portakern", 1
_DTYPES = ("float32", "bfloat16", "float16", "float64")
_MOST_LAYERS = 4096
_COUNTS = (
    *("vocabulary_size", "context_length", "features", "hidden_features"),
    *("heads", "key_heads", "head_dim"),
)
_FLAGS = ("query_key_value_bias", "out_bias", "mlp_bias", "query_key_norm", "tied_embeddings")
_EXPERT_COUNTS = ("count", "top_k", "hidden_features")


@dataclasses.dataclass(frozen=True)
class Manifest:
    """`weights` holds each weight's record by its name, and `files` the folder's other files."""

    config: Config
    dtype: str | None
    weights: dict[str, Any]
    files: list[str]

    def as_json(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "format_version": _VERSION,
            "dtype": self.dtype,
            "files": self.files,
            "model": _describe(self.config),
            "weights": self.weights,
        }


def is_manifest(path: Path | None) -> bool:
    return read_json(path).get("format") == _FORMAT


def read_manifest(path: Path) -> Manifest:
    settings = Settings(path, read_json(path))
    if (version := settings.count("format_version")) > _VERSION:
        raise settings.error(
            f"format_version {version} is newer than this portakern reads, which is up to "
            f"{_VERSION}. Upgrade portakern."
        )
    record(
        path, settings.values, ("format", "format_version", "dtype", "files", "model", "weights")
    )

    def is_names(value: Any) -> bool:
        return isinstance(value, list) and all(isinstance(name, str) for name in value)

    manifest = Manifest(
        _config(path, settings.get("model")),
        None if settings.get("dtype") is None else settings.one_of("dtype", None, _DTYPES),
        settings.expect("weights", None, lambda value: isinstance(value, dict), "an object"),
        settings.expect("files", None, is_names, "a list of names"),
    )
    # Transformers' files may repeat a tied weight, so the loader would pass over it.
    if manifest.config.tied_embeddings and "lm_head.weight" in manifest.weights:
        raise settings.error("tied_embeddings is set, but the weights have an lm_head.weight.")
    return manifest


def record(path: Path, value: Any, keys: Iterable[str], owner: str = "the file") -> Settings:
    """An object with just these keys."""
    if not isinstance(value, dict):
        raise ValueError(f"{path}: {owner} must be an object, not a {type(value).__name__}.")
    if unknown := value.keys() - set(keys):
        raise ValueError(
            f"{path}: {owner} has the key {min(unknown)!r}, which this portakern does not know."
        )
    if missing := set(keys) - value.keys():
        raise ValueError(f"{path}: {owner} lacks the key {min(missing)!r}.")
    return Settings(f"{path}, in {owner}", value)


def _describe(config: Config) -> dict[str, Any]:
    def experts(of: Experts | None) -> dict[str, Any] | None:
        keys = (*_EXPERT_COUNTS, "normalize_weights")
        return None if of is None else {key: getattr(of, key) for key in keys}

    plain = (*_COUNTS, *_FLAGS, "stop_tokens", "activation", "epsilon")
    return {key: getattr(config, key) for key in plain} | {
        "rope": dict(config.rope),
        "layers": [{"window": x.window, "experts": experts(x.experts)} for x in config.layers],
    }


def _config(path: Path, value: Any) -> Config:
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
    if not isinstance(layers, list) or not 0 < len(layers) <= _MOST_LAYERS:
        raise settings.error(f"layers must be a list of 1 to {_MOST_LAYERS}.")
    return Config(
        stop_tokens=settings.integers("stop_tokens"),
        activation=settings.one_of("activation", None, ACTIVATIONS),
        epsilon=settings.number("epsilon", 0, above=0),
        rope=rope,
        layers=tuple(_layer(path, layer) for layer in layers),
        **fields,
    )


def _layer(path: Path, value: Any) -> Layer:
    layer = record(path, value, ("window", "experts"), "a layer")
    window = None if layer.get("window") is None else layer.count("window")
    if layer.get("experts") is None:
        return Layer(window, None)
    experts = record(path, layer.get("experts"), (*_EXPERT_COUNTS, "normalize_weights"), "experts")
    count, top_k, hidden_features = map(experts.count, _EXPERT_COUNTS)
    if top_k > count:
        raise experts.error(f"top_k, {top_k}, is more than the {count} experts.")
    return Layer(window, Experts(count, top_k, hidden_features, experts.flag("normalize_weights")))
