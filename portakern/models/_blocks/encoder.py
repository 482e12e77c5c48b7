"""The layers of a model in which every place sees every other."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from portakern._ops.attention import dot_product_attention
from portakern._ops.compute_formats import attend_in
from portakern.models._blocks.mlp import MLP
from portakern.models._blocks.settings import count_layers, read_activation
from portakern.models._blocks.weights import FROM_HIDDEN, INTO_HIDDEN
from portakern.models._family import Config, Weight
from portakern.models._model import Parts

# The sizes of BERT-Base and ViT-Base.
_DEFAULTS = {"num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderSettings:
    """What an `EncoderBlock` is built from. A family with more to say subclasses it."""

    features: int
    hidden_features: int
    heads: int
    head_dim: int
    layers: int
    activation: str
    epsilon: float
    biases: tuple[bool, bool, bool] = (True, True, True)  # of the query, the key and the value
    norm_first: bool = True  # or else each norm follows a sum


def read_encoder(config: Config, kind: type[EncoderSettings] = EncoderSettings, **own: Any) -> Any:
    """Reads the keys that BERT and its kin share, into a `kind` with the fields in `own`."""
    config.refuse("pruned_heads")
    config = config.under(_DEFAULTS)
    features, heads = config.count("hidden_size", 768), config.count("num_attention_heads")
    if features % heads and "head_dim" not in own:
        raise config.error(f"num_attention_heads, {heads}, must divide hidden_size, {features}.")
    usual: dict[str, Any] = {
        "features": features,
        "hidden_features": config.count("intermediate_size"),
        "heads": heads,
        "head_dim": features // heads,
        "layers": count_layers(config),
        "activation": read_activation(config, "hidden_act", "gelu"),
        "epsilon": config.number("layer_norm_eps", 1e-12, above=0),
    }
    return kind(**usual | own)


def count_labels(config: Config) -> int:
    """How many classes a head has."""
    names = config.section("id2label").values
    return config.count("num_labels", len(names) or 2)


def head_named(config: Config) -> str | None:
    """What follows "For" in the name of Transformers' class."""
    names = config.expect("architectures", [], lambda x: isinstance(x, list), "a list")
    return str(names[0]).partition("For")[2] or None if names else None


class FullAttention(nnx.Module):
    """Attention to every place of a sequence, which may be the queries' own or another."""

    def __init__(self, settings: EncoderSettings, make: Parts) -> None:
        self.head_dim, wide = settings.head_dim, settings.heads * settings.head_dim
        self.compute_format = make.compute_format
        self.query, self.key, self.value = (
            make.linear(settings.features, wide, bias) for bias in settings.biases
        )
        self.out = make.linear(wide, settings.features, use_bias=True)

    def keys_and_values(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._in_heads(self.key(x)), self._in_heads(self.value(x))

    def __call__(self, x: jax.Array, memory: Any = None, **options: Any) -> jax.Array:
        """`memory` is another sequence's keys and values, and `options` are the op's."""
        query = self.query(x)
        memory = self.keys_and_values(x) if memory is None else memory
        arrays = self._in_heads(query), *memory
        out = attend_in(self.compute_format, dot_product_attention, arrays, **options)
        return self.out(out.reshape(query.shape))

    def _in_heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], x.shape[2] // self.head_dim, self.head_dim)


class EncoderBlock(nnx.Module):
    """Attention and then an MLP, each of which adds to the stream."""

    def __init__(self, settings: EncoderSettings, make: Parts) -> None:
        self.norm_first = settings.norm_first
        self.attention = FullAttention(settings, make)
        self.attention_norm = make.layer_norm(settings.features, settings.epsilon)
        self.mlp = MLP(settings.features, settings.hidden_features, settings.activation, make)
        self.mlp_norm = make.layer_norm(settings.features, settings.epsilon)

    def __call__(self, x: jax.Array, places: int | None = None, **options: Any) -> jax.Array:
        """Gives only the first `places`, which still see all of `x`. `options` are attention's."""
        seen = self.attention_norm(x) if self.norm_first else x
        memory = self.attention.keys_and_values(seen)
        x = x[:, :places] + self.attention(seen[:, :places], memory, **options)
        if self.norm_first:
            return x + self.mlp(self.mlp_norm(x))
        x = self.attention_norm(x)
        return self.mlp_norm(x + self.mlp(x))


def block_rows(path: str, names: Mapping[str, Any], heads: str = "heads") -> Iterator[Weight]:
    """The table's rows for the layers under `path`, from Transformers' names for them.

    `heads` is the setting that a mesh must divide to split attention.
    """
    axes = dict.fromkeys(("query", "key", "value"), (None, heads))
    for ours, theirs in names.items():
        known = axes | {"out": (heads, None), "up": INTO_HIDDEN, "down": FROM_HIDDEN}
        yield Weight(f"{path}.{ours}", theirs, axes=known.get(ours.rpartition(".")[2], ()))
