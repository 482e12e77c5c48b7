"""Reads a decoder's config.json, as Transformers 4 and 5 write it."""

import dataclasses
import re
import warnings
from typing import Any

from portakern._checkpoints.hub import WEIGHTS
from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import Source, read_json
from portakern._ops.rope_scaling import Scaling, known_keys

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu_exact"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu"),
    **dict.fromkeys(("gelu_fast", "gelu_accurate"), "gelu"),
    "relu": "relu",
}
_ORIGINAL = "original_max_position_embeddings"
# Other programs may have trained a model with these, but Transformers does not read them.
_UNREAD = ("rope_interleaved", "attn_logit_softcapping", "final_logit_softcapping")
_MOST_LAYERS = 4096
_LONGEST_CONTEXT = 2**31 - 1  # positions are int32


@dataclasses.dataclass(frozen=True)
class _Family:
    """`defaults` are Transformers' for keys that a file leaves out; `fixed` overrules the file."""

    architecture: str
    defaults: dict[str, Any]
    fixed: dict[str, Any]
    query_key_norm: bool = False
    # The name of the number of experts that wins, if a file has both.
    experts_key: str = "num_local_experts"


_NO_BIAS = {"attention_bias": False, "mlp_bias": False}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "eos_token_id": 2}
_ALL_SLIDE = {"max_window_layers": 0, "layer_types": None}
_ALL_SPARSE = dict.fromkeys(("mlp_only_layers", "decoder_sparse_step", "moe_intermediate_size"))
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_FAMILIES = {
    "llama": _Family(
        "LlamaForCausalLM",
        {"max_position_embeddings": 2048, "eos_token_id": 2},
        _ALL_SLIDE | {"use_sliding_window": False},
    ),
    "mistral": _Family(
        "MistralForCausalLM",
        _MISTRAL | {"sliding_window": 4096},
        _NO_BIAS | {"use_sliding_window": True, "max_window_layers": 0},
    ),
    "mixtral": _Family(
        "MixtralForCausalLM",
        _MISTRAL
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2},
        _NO_BIAS | _ALL_SLIDE | _ALL_SPARSE | {"use_sliding_window": True, "norm_topk_prob": True},
        experts_key="num_experts",
    ),
    "qwen2": _Family("Qwen2ForCausalLM", _QWEN, _NO_BIAS | {"query_key_value_bias": True}),
    "qwen3": _Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, {"mlp_bias": False}, True),
    "qwen3_moe": _Family(
        "Qwen3MoeForCausalLM",
        _QWEN
        | {"num_key_value_heads": 4, "moe_intermediate_size": 768}
        | {"num_experts": 128, "num_experts_per_tok": 8},
        _ALL_SLIDE | {"mlp_bias": False},
        True,
    ),
}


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


@dataclasses.dataclass(frozen=True)
class Config:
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
    rope: Scaling
    query_key_value_bias: bool
    out_bias: bool
    mlp_bias: bool
    query_key_norm: bool
    tied_embeddings: bool


def read_config(source: Source) -> Config:
    path = source.require("config.json")
    given = Settings(path, read_json(path))
    family = _family(given)
    if (count := given.get(family.experts_key, given.get("num_local_experts"))) is not None:
        given.values["num_experts"] = count
    settings = Settings(path, family.defaults | given.values | family.fixed)

    features, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    key_heads = settings.count("num_key_value_heads", heads)
    if heads % key_heads:
        raise settings.error(
            f"num_key_value_heads, {key_heads}, must divide num_attention_heads, {heads}."
        )
    head_dim = settings.count("head_dim", features // heads)
    if head_dim % 2:
        raise settings.error(f"head_dim must be even for RoPE; got {head_dim}.")
    rope = _rope(settings)
    generation_path = source.find_optional("generation_config.json", beside=WEIGHTS)
    generation = Settings(generation_path, read_json(generation_path))
    attention_bias = settings.flag("attention_bias")
    return Config(
        vocabulary_size=settings.count("vocab_size"),
        context_length=stretched(settings.count("max_position_embeddings"), rope),
        stop_tokens=generation.integers("eos_token_id") or settings.integers("eos_token_id"),
        features=features,
        hidden_features=settings.count("intermediate_size"),
        heads=heads,
        key_heads=key_heads,
        head_dim=head_dim,
        layers=_layers(settings, has_experts="num_experts" in family.defaults),
        activation=_ACTIVATIONS[settings.one_of("hidden_act", "silu", _ACTIVATIONS)],
        epsilon=settings.number("rms_norm_eps", 1e-6, above=0),
        rope=rope,
        query_key_value_bias=family.fixed.get("query_key_value_bias", attention_bias),
        out_bias=attention_bias,
        mlp_bias=settings.flag("mlp_bias"),
        query_key_norm=family.query_key_norm,
        tied_embeddings=settings.flag("tie_word_embeddings"),
    )


def stretched(context: int, rope: Scaling) -> int:
    """A config may give the length that the model had before its RoPE was scaled."""
    if rope["rope_type"] not in ("linear", "yarn"):
        return context
    reach = rope["factor"] * rope.get(_ORIGINAL, context)
    return max(context, int(min(reach, _LONGEST_CONTEXT)))


def _family(settings: Settings) -> _Family:
    family = _FAMILIES[settings.one_of("model_type", None, _FAMILIES)]

    def is_this_family(names: Any) -> bool:
        """A class is another model if it has another head, or code of its own."""
        if settings.get("auto_map"):
            return names in ([family.architecture], [])
        return not re.search("For(?!CausalLM)[A-Z]", str(names))

    settings.expect("architectures", [], is_this_family, str([family.architecture]))
    settings.refuse("per_layer_config")
    if not settings.flag("is_causal", True):
        raise settings.error("is_causal must be true: attention both ways is not supported.")
    _warn_of_unread(settings, [key for key in _UNREAD if settings.get(key)])
    return family


def _warn_of_unread(settings: Settings, keys: list[str]) -> None:
    if keys:
        warnings.warn(
            f"{settings.path}: ignoring {', '.join(keys):.200}, as Transformers does.", stacklevel=2
        )


def _rope(settings: Settings) -> Scaling:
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
    if shared.get("partial_rotary_factor", 1) != 1:
        if kind != "default":
            raise settings.error("partial_rotary_factor is not supported for this architecture.")
        unread.append("partial_rotary_factor")
    if kind in ("yarn", "llama3"):
        context = settings.count("max_position_embeddings")
        parameters[_ORIGINAL] = settings.count(_ORIGINAL, shared.count(_ORIGINAL, context))
        if kind == "yarn" and given.get("factor", 0) is None:
            parameters["factor"] = context / parameters[_ORIGINAL]
        if given.get("truncate", True) is None and kind == "yarn":
            parameters["truncate"] = False
    try:
        scaling = Scaling(parameters)
    except (ValueError, OverflowError) as error:
        raise settings.error(f"{key} is not supported: {error}") from None
    _warn_of_unread(settings, unread)
    return scaling


def _layers(settings: Settings, *, has_experts: bool) -> tuple[Layer, ...]:
    count = settings.count("num_hidden_layers")
    if count > _MOST_LAYERS:
        raise settings.error(f"num_hidden_layers must be at most {_MOST_LAYERS}; got {count}.")
    window = None
    if settings.flag("use_sliding_window") and settings.get("sliding_window") is not None:
        window = settings.count("sliding_window")
    first = settings.count("max_window_layers", 28, least=0) if window else 0
    full, sliding = "full_attention", "sliding_attention"

    def is_valid(kinds: Any) -> bool:
        known = (full, "attention", sliding) if window else (full, "attention")
        return isinstance(kinds, list) and len(kinds) == count and all(k in known for k in kinds)

    kinds = settings.expect(
        "layer_types",
        [sliding if window and i >= first else full for i in range(count)],
        is_valid,
        f"a list of {count} of {full} or, with a sliding_window, {sliding}",
    )
    experts, dense, step = None, set[int](), 1
    if has_experts:
        experts, dense = _experts(settings), set(settings.integers("mlp_only_layers"))
        step = settings.count("decoder_sparse_step", 1)
    return tuple(
        Layer(
            window if kind == sliding else None, None if i in dense or (i + 1) % step else experts
        )
        for i, kind in enumerate(kinds)
    )


def _experts(settings: Settings) -> Experts | None:
    count, top_k = settings.count("num_experts", least=0), settings.count("num_experts_per_tok")
    if count == 0:
        return None
    if top_k > count:
        raise settings.error(f"num_experts_per_tok, {top_k}, is more than the {count} experts.")
    hidden = settings.count("moe_intermediate_size", settings.count("intermediate_size"))
    return Experts(count, top_k, hidden, settings.flag("norm_topk_prob"))
