"""The decoding step of an int4 model at Llama-8B's shapes, with types in place of weights."""

import jax
import jax.numpy as jnp
from cuda.calls import ints, of, weight
from flax import nnx

from portakern.models._model import Origin, build
from portakern.models._session import _Signature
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
    """The function that `generate` compiles, and its arguments' types, the caches first."""
    origin, config = Origin(family), _CONFIG | {"model_type": family, "num_hidden_layers": layers}
    model = build(origin, origin.family.settings(Config(None, config)), jnp.dtype(dtype))
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param):
            shape = node.get_value().shape[:: -1 if path[0] == "embed" else 1]
            node.set_value(weight(shape, "int4")() if len(shape) == 2 else of(*shape, dtype=dtype))
    weights, structure = jax.tree.flatten(model)
    caches = ((of(batch, 4096, 8, 128, dtype=dtype),) * 2,) * layers
    signature = _Signature(structure, (), model._states(), caches, batch, None, None)

    def function(caches, weights, *integers):
        return signature.step(weights, caches, *integers)

    return function, caches, weights, ints(1, batch), ints(batch), ints(batch)
