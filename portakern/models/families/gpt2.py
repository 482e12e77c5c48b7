"""GPT-2: learned positions, layer norms and an MLP with no gate."""

import functools
from typing import Any

from portakern.models.extend import (
    FROM_HEADS,
    FROM_HIDDEN,
    INTO_HEADS,
    INTO_HIDDEN,
    Block,
    Config,
    Family,
    GgufFile,
    Layer,
    Parts,
    PositionedDecoder,
    Stored,
    Weight,
    config_from_gguf,
    count_layers,
    part,
    plain_mlp,
    read_activation,
    read_decoder,
)
from portakern.models.extend import LayerNormSettings as Settings

# Each key's usual name, which wins if a file has both, and its default.
_SIZES = {
    "n_embd": ("hidden_size", 768),
    "n_head": ("num_attention_heads", 12),
    "n_layer": ("num_hidden_layers", 12),
    "n_positions": ("max_position_embeddings", 1024),
}
_DEFAULTS = {"vocab_size": 50257, "eos_token_id": 50256, "tie_word_embeddings": True}
_NOT_READ = ("num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps")


def read(config: Config) -> Settings:
    config.refuse("add_cross_attention")
    sizes = {usual: config.count(key, default) for key, (usual, default) in _SIZES.items()}
    config = config.under(_DEFAULTS | sizes, dict.fromkeys(_NOT_READ))
    features, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if features % heads:
        raise config.error(f"n_head, {heads}, must divide n_embd, {features}.")
    scale = (features // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    fades = config.flag("scale_attn_by_inverse_layer_idx")
    return read_decoder(
        config.under({}, {"intermediate_size": config.count("n_inner", 4 * features)}),
        Settings,
        layers=tuple(
            Layer(None, None, scale=scale / (index + 1) if fades else scale)
            for index in range(count_layers(config))
        ),
        activation=read_activation(config, "activation_function", "gelu_new"),
        epsilon=config.number("layer_norm_epsilon", 1e-5, above=0),
        rope=None,
        query_key_value_bias=True,
        out_bias=True,
        mlp_bias=True,
    )


def from_gguf(file: GgufFile) -> dict[str, Any]:
    own = ("rope", "attention.layer_norm_rms_epsilon")
    config = config_from_gguf(file, own=own, in_each_layer="attn_qkv")
    epsilon = file.settings.number("attention.layer_norm_epsilon", 0, above=0)
    sizes = {key: config.pop(usual) for key, (usual, _) in _SIZES.items()}
    # The converter's keys for these two need not agree with the tensors.
    sizes["n_inner"] = file.require("blk.0.ffn_up.weight").shape[0]
    sizes["n_positions"] = file.require("position_embd.weight").shape[0]
    return config | sizes | {"layer_norm_epsilon": epsilon}


def module(settings: Settings, make: Parts) -> PositionedDecoder:
    return PositionedDecoder(settings, make, functools.partial(Block, mlp=plain_mlp))


def _product(path: str, theirs: str, gguf: str, axes: Any, rows: Any = None) -> Weight:
    stored = Stored(f"transformer.h.*.{theirs}", rows=rows, transposed=True)
    return Weight(f"layers.*.{path}", stored, Stored(f"blk.*.{gguf}", rows=rows), axes)


def _thirds(settings: Settings) -> list[int]:
    return [settings.features] * 3


WEIGHTS = (
    Weight("embed", "transformer.wte", "token_embd", ("vocabulary", None)),
    Weight("positions", "transformer.wpe", "position_embd", quantize=False),
    Weight("layers.*.attention_norm", "transformer.h.*.ln_1", "blk.*.attn_norm"),
    *(
        _product(f"attention.{name}", "attn.c_attn", "attn_qkv", INTO_HEADS, part(index, _thirds))
        for index, name in enumerate(("query", "key", "value"))
    ),
    _product("attention.out", "attn.c_proj", "attn_output", FROM_HEADS),
    Weight("layers.*.mlp_norm", "transformer.h.*.ln_2", "blk.*.ffn_norm"),
    _product("mlp.up", "mlp.c_fc", "ffn_up", INTO_HIDDEN),
    _product("mlp.down", "mlp.c_proj", "ffn_down", FROM_HIDDEN),
    Weight("norm", "transformer.ln_f", "output_norm"),
    Weight("head", "lm_head", "output", (None, "vocabulary"), tied_to="embed"),
)

FAMILY = Family(
    "gpt2",
    ["GPT2LMHeadModel"],
    read,
    module,
    WEIGHTS,
    gguf={"gpt2": from_gguf},
    prefixes=("transformer",),
    ignored=r"\.attn\.(masked_)?bias$",  # Older writers saved the causal mask.
)
