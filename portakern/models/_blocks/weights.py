"""The rows of the table for the shared blocks, under the names that most checkpoints use."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from portakern.models._family import Stored, Weight

INTO_HEADS = (None, "key_heads")
FROM_HEADS = ("key_heads", None)
INTO_HIDDEN = (None, "hidden")
FROM_HIDDEN = ("hidden", None)


def in_layer(path: str, transformers: Any, gguf: Any = (), *axes: Any, **options: Any) -> Weight:
    """A row for each layer, with names that follow "model.layers.*." and "blk.*."."""
    row = Weight(f"layers.*.{path}", transformers, gguf, *axes, **options)

    def under(prefix: str, column: str) -> tuple[Stored, ...]:
        return tuple(dataclasses.replace(x, name=prefix + x.name) for x in row.forms(column))

    return dataclasses.replace(
        row, transformers=under("model.layers.*.", "transformers"), gguf=under("blk.*.", "gguf")
    )


def part(index: int, sizes: Callable[[Any], Sequence[int]]) -> Callable[[Any], slice]:
    """For `Stored.rows`: one of several weights of these sizes, which follow one another."""
    return lambda settings: slice(sum(sizes(settings)[:index]), sum(sizes(settings)[: index + 1]))


def _expert_sizes(settings: Any) -> list[int]:
    return [next(x.experts.hidden_features for x in settings.layers if x.experts)] * 2


def expert_rows(prefix: str, *names: str) -> list[Weight]:
    """`names` are those of gate, up and down in a file that has a tensor for each expert."""
    rows = []
    for index, (ours, theirs) in enumerate(zip(("gate", "up", "down"), names, strict=True)):
        forms: list[str | Stored] = [f"{prefix}.experts.#.{theirs}.weight"]
        forms.append(f"mlp.experts.#.{ours}_proj.weight")
        for stack in dict.fromkeys(("mlp.experts", f"{prefix}.experts")):
            forms.append(f"{stack}.{ours}_proj")
            if ours != "down":
                forms.append(Stored(f"{stack}.gate_up_proj", rows=part(index, _expert_sizes)))
        axes = (None, *(FROM_HIDDEN if ours == "down" else INTO_HIDDEN))
        gguf: list[str | Stored] = [f"ffn_{ours}_exps.weight"]
        if ours != "down":
            gguf.append(Stored("ffn_gate_up_exps.weight", rows=part(index, _expert_sizes)))
        rows.append(in_layer(f"mlp.{ours}", forms, gguf, axes))
    router = f"{prefix}.gate", "mlp.gate"
    return [in_layer("mlp.router", router, "ffn_gate_inp", quantize=False), *rows]


def _unpaired(heads: str) -> Callable[[Any], np.ndarray]:
    def rows(settings: Any) -> np.ndarray:
        count = getattr(settings, heads)
        return np.arange(count * settings.head_dim).reshape(count, -1, 2).mT.reshape(-1)

    return rows


_USUAL = (
    Weight("embed", "model.embed_tokens", "token_embd", ("vocabulary", None)),
    in_layer("attention_norm", "input_layernorm", "attn_norm"),
    in_layer("mlp_norm", "post_attention_layernorm", "ffn_norm"),
    in_layer("attention.query_norm", "self_attn.q_norm", "attn_q_norm"),
    in_layer("attention.key_norm", "self_attn.k_norm", "attn_k_norm"),
    in_layer("attention.query", "self_attn.q_proj", "attn_q", INTO_HEADS),
    in_layer("attention.key", "self_attn.k_proj", "attn_k", INTO_HEADS),
    in_layer("attention.value", "self_attn.v_proj", "attn_v", INTO_HEADS),
    in_layer("attention.out", "self_attn.o_proj", "attn_output", FROM_HEADS),
    in_layer("mlp.gate", "mlp.gate_proj", "ffn_gate", INTO_HIDDEN),
    in_layer("mlp.up", "mlp.up_proj", "ffn_up", INTO_HIDDEN),
    in_layer("mlp.down", "mlp.down_proj", "ffn_down", FROM_HIDDEN),
    *expert_rows("mlp", "gate_proj", "up_proj", "down_proj"),
    Weight("norm", "model.norm", "output_norm"),
    Weight("head", "lm_head", "output", (None, "vocabulary"), tied_to="embed"),
)
# For some architectures llama.cpp orders each head's rows for interleaved RoPE.
PAIRED_IN_GGUF = tuple(
    in_layer(
        f"attention.{ours}",
        f"self_attn.{ours[0]}_proj",
        Stored(f"attn_{ours[0]}", rows=_unpaired(heads)),
        INTO_HEADS,
    )
    for ours, heads in (("query", "heads"), ("key", "key_heads"))
)


def decoder_weights(*rows: Weight) -> tuple[Weight, ...]:
    """The table of a `Decoder` of `Block`s, in which these rows replace or join the usual ones."""

    def place(row: Weight) -> tuple[str, bool]:
        return row.path, len(row.axes) > 2

    return tuple({place(row): row for row in (*_USUAL, *rows)}.values())
