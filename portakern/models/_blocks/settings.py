"""Reads a decoder's config.json, as Transformers 4 and 5 write it."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from portakern._checkpoints.settings import Settings
from portakern._ops.rope_scaling import Scaling, known_keys
from portakern.models._family import Config
from portakern.models._model import Parts

ACTIVATION_NAMES = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu_exact"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu"),
    **dict.fromkeys(("gelu_fast", "gelu_accurate"), "gelu"),
    "relu": "relu",
}
ORIGINAL = "original_max_position_embeddings"
# Other programs may have trained a model with these, but Transformers reads them only for the
# families that set these fields.
_UNREAD = {
    "rope_interleaved": None,
    "attn_logit_softcapping": "attention_soft_cap",
    "final_logit_softcapping": "logits_soft_cap",
}
MOST_LAYERS = 4096
_LONGEST_CONTEXT = 2**31 - 1  # positions are int32


@dataclasses.dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    hidden_features: int
    normalize_weights: bool


@dataclasses.dataclass(frozen=True)
class Layer:
    window: int | None  # how many keys a query sees, its own included
    experts: Experts | None
    rope: Scaling | None = None  # if it is not the model's
    scale: float | None = None  # of the attention logits, if it is not the usual one


@dataclasses.dataclass(frozen=True)
class DecoderSettings:
    """What the shared blocks are built from. A family with more to say subclasses it."""

    vocabulary_size: int
    context_length: int
    stop_tokens: tuple[int, ...]
    features: int
    hidden_features: int
    heads: int
    key_heads: int
    head_dim: int
    layers: tuple[Layer, ...]
    activation: str
    epsilon: float
    rope: Scaling | None
    query_key_value_bias: bool
    out_bias: bool
    mlp_bias: bool
    query_key_norm: bool
    tied_embeddings: bool
    _: dataclasses.KW_ONLY
    attention_soft_cap: float | None = None
    logits_soft_cap: float | None = None
    sinks: bool = False
    # When a sequence grows past this length, all that was cached for it must be computed again.
    recomputed_past: int | None = None
    needs_features: bool = False

    def norm(self, make: Parts, features: int) -> Any:
        return make.rms_norm(features, self.epsilon)


def read_decoder(config: Config, kind: type[DecoderSettings] = DecoderSettings, **own: Any) -> Any:
    """Reads the keys that Llama and its kin share, into a `kind`.

    `own` has the fields that the family reads in a way of its own, and those that it adds.
    """
    config.refuse("per_layer_config")
    if not config.flag("is_causal", True):
        raise config.error("is_causal must be true: attention both ways is not supported.")
    unread = (key for key, field in _UNREAD.items() if config.get(key) and field not in own)
    _warn_of_unread(config, list(unread))

    features, heads = config.count("hidden_size"), config.count("num_attention_heads")
    key_heads = config.count("num_key_value_heads", heads)
    if heads % key_heads:
        raise config.error(
            f"num_key_value_heads, {key_heads}, must divide num_attention_heads, {heads}."
        )
    head_dim = config.count("head_dim", features // heads)
    rope = own["rope"] if "rope" in own else read_rope(config)
    if rope is not None and (size := int(head_dim * rope.get("partial_rotary_factor", 1))) % 2:
        share = "" if size == head_dim else " times partial_rotary_factor"
        raise config.error(f"head_dim{share} must be even for RoPE; got {size}.")
    generation = config.file("generation_config.json")
    usual: dict[str, Any] = {
        "vocabulary_size": config.count("vocab_size"),
        "context_length": stretched(config.count("max_position_embeddings"), rope),
        "stop_tokens": generation.integers("eos_token_id") or config.integers("eos_token_id"),
        "features": features,
        "hidden_features": config.count("intermediate_size"),
        "heads": heads,
        "key_heads": key_heads,
        "head_dim": head_dim,
        "layers": own.get("layers") or read_layers(config),
        "activation": read_activation(config, "hidden_act", "silu"),
        "epsilon": config.number("rms_norm_eps", 1e-6, above=0),
        "rope": rope,
        "query_key_value_bias": config.flag("attention_bias"),
        "out_bias": config.flag("attention_bias"),
        "mlp_bias": config.flag("mlp_bias"),
        "query_key_norm": False,
        "tied_embeddings": config.flag("tie_word_embeddings"),
    }
    return kind(**usual | own)


def read_activation(config: Settings, key: str, default: str) -> str:
    """As `pk.gated_mlp` names it."""
    return ACTIVATION_NAMES[config.one_of(key, default, ACTIVATION_NAMES)]


def stretched(context: int, rope: Scaling | None) -> int:
    """A config may give the length that the model had before its RoPE was scaled."""
    if rope is None or rope["rope_type"] not in ("linear", "yarn"):
        return context
    reach = rope["factor"] * rope.get(ORIGINAL, context)
    return max(context, int(min(reach, _LONGEST_CONTEXT)))


def _warn_of_unread(settings: Settings, keys: list[str]) -> None:
    if keys:
        warnings.warn(
            f"{settings.path}: ignoring {', '.join(keys):.200}, as Transformers does.", stacklevel=2
        )


def read_rope(settings: Settings, *, partial: bool = False) -> Scaling:
    """`partial` says whether the family can rotate only a part of each head."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    given = settings.section(key).values
    if any(isinstance(value, dict) for value in given.values()):
        raise settings.error(f"{key} for each type of layer is not supported.")
    kind = given.get("rope_type") or given.get("type") or "default"
    parameters = {name: value for name, value in given.items() if name in known_keys(kind)}
    unread = [f"{key}.{name}" for name in given if name not in parameters]

    shared = Settings(settings.path, settings.values | given)
    parameters["rope_theta"] = shared.number("rope_theta", 1e4, above=1)
    newer = settings.get("rope_parameters")
    if isinstance(newer, dict) and newer.get("rope_theta") not in (None, parameters["rope_theta"]):
        unread.append("rope_parameters.rope_theta (rope_scaling takes its place)")
    parameters.pop("partial_rotary_factor", None)
    if (share := shared.get("partial_rotary_factor", 1)) != 1 and partial:
        if shared.number("partial_rotary_factor", 1, above=0) > 1:
            raise settings.error(f"partial_rotary_factor must be at most 1; got {share}.")
        parameters["partial_rotary_factor"] = share
    elif share != 1:
        if kind != "default":
            raise settings.error("partial_rotary_factor is not supported for this architecture.")
        unread.append("partial_rotary_factor")
    if kind in ("yarn", "llama3"):
        context = settings.count("max_position_embeddings")
        parameters[ORIGINAL] = settings.count(ORIGINAL, shared.count(ORIGINAL, context))
        if kind == "yarn" and given.get("factor", 0) is None:
            parameters["factor"] = context / parameters[ORIGINAL]
        if given.get("truncate", True) is None and kind == "yarn":
            parameters["truncate"] = False
    try:
        scaling = Scaling(parameters)
    except (ValueError, OverflowError) as error:
        raise settings.error(f"{key} is not supported: {error}") from None
    _warn_of_unread(settings, unread)
    return scaling


def count_layers(config: Settings, key: str = "num_hidden_layers") -> int:
    """The number of layers, within the limit on it."""
    if (count := config.count(key)) > MOST_LAYERS:
        raise config.error(f"{key} must be at most {MOST_LAYERS}; got {count}.")
    return count


def read_layers(
    config: Settings,
    *,
    slides: Callable[[int], bool] | None = None,
    experts: Callable[[int], Experts | None] = lambda index: None,
) -> tuple[Layer, ...]:
    """`slides` says which layers have the `sliding_window`, unless `layer_types` does.

    With None, the family has no window and neither key is read.
    """
    count, window = count_layers(config), None
    if slides is None:
        return tuple(Layer(None, experts(index)) for index in range(count))
    if config.get("sliding_window") is not None:
        window = config.count("sliding_window")
    full, sliding = "full_attention", "sliding_attention"

    def is_valid(kinds: Any) -> bool:
        known = (full, "attention", sliding) if window else (full, "attention")
        return isinstance(kinds, list) and len(kinds) == count and all(k in known for k in kinds)

    kinds = config.expect(
        "layer_types",
        [sliding if window and slides(index) else full for index in range(count)],
        is_valid,
        f"a list of {count} of {full} or, with a sliding_window, {sliding}",
    )
    return tuple(Layer(window if x == sliding else None, experts(i)) for i, x in enumerate(kinds))


def read_experts(
    config: Settings, keys: Sequence[str], hidden_features: int, normalize_weights: bool
) -> Experts | None:
    """`keys` are the names of the number of experts. The first that has a value wins."""
    key = next((key for key in keys if config.get(key) is not None), keys[-1])
    count, top_k = config.count(key, least=0), config.count("num_experts_per_tok")
    if count == 0:
        return None
    if top_k > count:
        raise config.error(f"num_experts_per_tok, {top_k}, is more than the {count} experts.")
    return Experts(count, top_k, hidden_features, normalize_weights)
