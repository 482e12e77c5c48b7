"""Made each folder in `saved`, which every later portakern must load. Never make one again.

For a new format version, add another: python tests/models/make_saved_fixture.py NAME
"""

import dataclasses
import sys
from pathlib import Path

import numpy as np

import portakern as pk
from portakern.models._slots import Role, slots

HERE = Path(__file__).parent
# One for each matrix. Between them they use every leaf, plane of bits and type of scale.
RECIPES = (
    ("int8", {}),
    ("int4", {}),
    ("int5", {"zero_point": "float", "group_size": 16}),
    ("int6", {"zero_point": "integer"}),
    ("int3", {"second_level": True}),
    ("fp8_e4m3", {"group_size": (16, 16)}),
    ("fp8_e5m2", {"group_size": "tensor"}),
    ("fp6_e2m3", {"group_size": "channel"}),
    ("fp6_e3m2", {"rotation": 16}),
    ("fp4_e2m1", {}),
    ("int2", {}),
    ("int1", {}),
    ("mxfp4", {}),
    ("nvfp4", {}),
    ("nf4", {}),
    ("mxfp8", {}),
)


def main(name):
    folder = HERE / "saved" / name
    folder.mkdir(parents=True)
    source, random = HERE / "fixtures" / "qwen3_moe", np.random.default_rng(0)
    model = pk.models.load(source, device="cpu")
    floats = pk.models.load(source, device="cpu", dtype="float32")
    pairs = zip(slots(model), slots(floats), strict=True)
    pairs = [pair for pair in pairs if pair[0].role not in (Role.VECTOR, Role.ROUTER)]
    for (slot, plain), (format, options) in zip(pairs, RECIPES, strict=True):
        turn = np.transpose if slot.role is Role.EMBEDDING else np.asarray
        weight = pk.quantize(turn(slot.parameter.get_value()), format, **options)
        if format == "int4":
            order = random.permutation(weight.shape[0]).astype(np.int32)
            weight = dataclasses.replace(weight, row_order=order)
        slot.parameter.set_value(weight)
        plain.parameter.set_value(turn(weight.dequantize()))
    model._tokenizer = pk.models.load(HERE / "fixtures" / "llama", device="cpu")._tokenizer
    pk.models.save(model, folder)
    # The logits are those of the weights as floats, so they owe nothing to the stored layout.
    tokens = random.integers(0, 260, (1, 8))
    np.savez(folder.with_suffix(".npz"), tokens=tokens, logits=floats(tokens))


if __name__ == "__main__":
    main(sys.argv[1])
