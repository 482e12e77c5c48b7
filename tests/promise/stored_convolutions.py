"""Trees in which d9ab486 left as floats what is now quantized. With that commit's code,

    python tests/promise/stored_convolutions.py tests/promise/d9ab486_convolutions

wrote the archive. Never make it again.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

import portakern as pk

X = np.random.default_rng(0).standard_normal((1, 3, 3, 4), np.float32)


def function(weights, x):
    layout = "NHWC", "HWIO", "NHWC"
    x = jax.lax.conv_general_dilated(x, weights["conv"], (1, 1), "SAME", None, None, layout)
    scaled, both = weights["dense"]
    # The last product would now fold this weight the other way, were it not scaled.
    return x @ (scaled / 4) @ both @ (both.T / 4)


def call(model, x):
    return model(x)


def arrays():
    random = np.random.default_rng(0)
    conv, scaled, both = (
        random.standard_normal(shape, np.float32) for shape in ((3, 3, 4, 16), (16, 16), (16, 16))
    )
    return {"conv": conv, "dense": [scaled, both]}


def module():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Conv(4, 16, (3, 3), rngs=rngs), nnx.Linear(16, 16, rngs=rngs))


# Each one's function, the maker of its floats, and its format.
MODELS = {"arrays": (function, arrays, "nf4"), "nnx": (call, module, "int8")}


def record(folder):
    results = {}
    with ocp.StandardCheckpointer() as checkpointer:
        for name, (fn, make, format) in MODELS.items():
            packed = pk.quantize_weights(fn, make(), X, format=format)
            results[name] = pk.accelerate(fn)(packed, X)
            checkpointer.save(folder / name, nnx.state(packed) if name == "nnx" else packed)
    np.savez(folder / "results.npz", **results)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
        shutil.make_archive(sys.argv[1], "zip", scratch)
