"""The decoding step of an int4 model at Llama-8B's shapes, with types in place of weights."""

import jax
import jax.numpy as jnp
from cuda.calls import ints, of, weight
from flax import nnx

import portakern as pk
from portakern.models._engine.cache import Layout
from portakern.models._engine.programs import BlockKind
from portakern.models._model import Origin, build
from portakern.models._state import states_in
from portakern.models.extend import Config

_CONFIG = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
}


def step(layers, family="llama", dtype="bfloat16", batch=1):
    """A step up to its logits, and its arguments' types, the caches first."""
    origin, config = Origin(family), _CONFIG | {"model_type": family, "num_hidden_layers": layers}
    model = build(origin, origin.family.settings(Config(None, config)), jnp.dtype(dtype))
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param):
            shape = node.get_value().shape[:: -1 if path[0] == "embed" else 1]
            node.set_value(weight(shape, "int4")() if len(shape) == 2 else of(*shape, dtype=dtype))
    pages = pk.PagedCache(*[of(256 * batch, 16, 8, 128, dtype=dtype)] * 2)
    layout = Layout(*[ints(batch)] * 7, {0: ints(batch, 256)}, ints(batch, 2))

    def function(caches, model, tokens, layout):
        x = model._embedded(tokens[None], layout.positions[None])
        for index, block in enumerate(model.layers):
            weights, structure = jax.tree.flatten(block)
            kind = BlockKind(structure, states_in(structure), (None, None), None)
            x, caches[index] = kind.run(weights, caches[index], x, layout, {})
        return model._logits(model.after_layers(x)), caches

    return function, [(pages,)] * layers, model, ints(batch), layout
