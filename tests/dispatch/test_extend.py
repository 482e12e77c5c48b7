"""`portakern.extend`: what kernels are written with."""

import ast
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import portakern as pk
from portakern import extend

ROOT = Path(pk.__file__).parent.parent


def test_the_backends_use_no_private_attribute_of_a_weight():
    """import-linter sees only their imports."""
    private = {name for name in vars(pk.QuantizedArray) if name[0] == "_" != name[1]}
    assert "_rows" in private
    for path in (ROOT / "portakern/_backends").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                assert node.attr not in private, f"{path}:{node.lineno}"


@pytest.mark.parametrize("name", extend.__all__)
def test_each_name_is_in_the_manual(name):
    manual = (Path(__file__).parents[2] / "docs/backends.md").read_text("utf-8")
    assert f"`{name}`" in manual or f"`{name}(" in manual


@pytest.mark.parametrize("format", ["int3", "mxfp4", "nf4"])
def test_a_weight_can_be_read_with_it(format):
    w = pk.quantize(np.random.default_rng(0).standard_normal((100, 20), np.float32), format)
    row = extend.FORMATS[w.format]
    levels = row.numbers.decode(extend.unpack(w.codes, row.bits))
    values = extend.untile(levels * jnp.repeat(row.decode_scales(w.scales), w.group_size, -2))
    np.testing.assert_array_equal(values[:100, :20], w.dequantize())
    np.testing.assert_array_equal(extend.expand_rows(w, 32, 64), w.dequantize()[32:96])


def test_key_range():
    query, key = jnp.ones((2, 3, 1, 4)), jnp.ones((2, 9, 1, 4))
    first, end = extend.key_range(
        query,
        key,
        is_causal=True,
        local_window_size=(2, 5),
        query_offset=jnp.array([0, 5]),
        key_value_seq_lengths=jnp.array([9, 7]),
    )
    assert first.tolist() == [[0, 0, 0], [3, 4, 5]]
    assert end.tolist() == [[1, 2, 3], [6, 7, 7]]
