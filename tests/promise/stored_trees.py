"""The quantized trees that a release stored. Run this with a release's code to record its own:

    python tests/promise/stored_trees.py tests/promise/COMMIT

That writes COMMIT.zip. Never make a recorded archive again.
"""

import functools
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

import portakern as pk

GGUF = Path(__file__).parent.parent / "models" / "fixtures_gguf" / "qwen3.gguf"  # a Q4_K_M
TOKENS = np.int32([[3, 1, 4]])
OPTIONS = {
    "int4": {"format": "int4"},
    "int8": {"format": "int8", "group_size": "channel"},
    "rotated": {"format": "int4", "rotation": 32},
    "zero_points": {"format": "int4", "zero_point": "integer"},
    "offsets": {"format": "int3", "zero_point": "float", "group_size": 48},
    "fp8": {"format": "fp8"},
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
}


def function(weights, tokens):
    x = weights["embed"][tokens]
    return jax.numpy.einsum("btd,dnh->btnh", x, weights["heads"]) + weights["bias"]


def from_function(name, abstract):
    random = np.random.default_rng(0)
    shapes = {"embed": (16, 64), "heads": (64, 2, 8), "bias": (8,)}
    weights = {key: random.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    weights = jax.eval_shape(lambda: weights) if abstract else jax.device_put(weights)
    return pk.quantize_weights(function, weights, TOKENS, **OPTIONS[name])


def from_nnx(quantizer, name, abstract):
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Embed(16, 64, rngs=rngs), nnx.Linear(64, 16, rngs=rngs))

    def with_layers():
        pk.nnx.quantize(model := make(), **OPTIONS[name])
        return nnx.state(model)

    if quantizer == "layers":
        return jax.eval_shape(with_layers) if abstract else with_layers()
    model = nnx.eval_shape(make) if abstract else make()
    return nnx.state(pk.quantize_weights(lambda m, x: m(x), model, TOKENS, **OPTIONS[name]))


def compact(abstract):
    """A weight of each K type, with its two levels of scale apart."""
    weights = {w.format: w for w in weights_of(pk.models.load(GGUF, device="cpu"))}
    tiles = jax.tree.map(lambda leaf: leaf[:1], weights)
    return jax.eval_shape(lambda: tiles) if abstract else tiles


TREES = {
    **{name: functools.partial(from_function, name) for name in OPTIONS},
    **{
        f"nnx_{quantizer}_{name}": functools.partial(from_nnx, quantizer, name)
        for quantizer in ("weights", "layers")
        for name in ("int4", "rotated")
    },
    "compact": compact,
}


def weights_of(tree, kind=pk.QuantizedArray):
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, pk.QuantizedArray))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def values_of(tree):
    """All that a tree stands for, in one vector."""
    arrays = [*(w.dequantize() for w in weights_of(tree)), *weights_of(tree, jax.Array)]
    return np.concatenate([np.ravel(array) for array in arrays])


def record(folder):
    trees = {name: make(abstract=False) for name, make in TREES.items()}
    with ocp.StandardCheckpointer() as checkpointer:
        for name, tree in trees.items():
            checkpointer.save(folder / name, tree)
    np.savez_compressed(folder / "values.npz", **{k: values_of(v) for k, v in trees.items()})
    pickled = {name: weights_of(jax.device_get(trees[name])) for name in ("rotated", "compact")}
    (folder / "weights.pickle").write_bytes(pickle.dumps(pickled))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
        shutil.make_archive(sys.argv[1], "zip", scratch)
