"""What may befall a quantized weight as a pytree: a restore into another kind, or a cast."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from device.support import run_python
from flax import nnx

import portakern as pk
from portakern._trials.case import Draw
from portakern._trials.weights import Quantized

pytestmark = pytest.mark.usefixtures("unoptimised")

INT4 = Quantized("int4")
like = functools.partial(dataclasses.replace, INT4)


def weight(kind, rows=64):
    return jax.device_put(kind.maker(rows, 16)(Draw(np.random.default_rng(0), None, {})))


@pytest.mark.parametrize(
    "kinds",
    [
        (INT4, like(format="fp4_e2m1")),
        (INT4, like(rotation=32)),
        (INT4, like(group_size=48)),
        (INT4, like(shift="zero_points")),
        (INT4, like(shift="offsets")),
        (INT4, like(outer=True)),
        (INT4, like(reordered=True)),
        (like(rotation=16), like(rotation=32)),
        (like(format="fp8_e4m3"), like(format="fp8_e5m2")),
        (like(format="mxfp4"), like(format="nf4")),
    ],
    ids=lambda kinds: "-".join(map(str, kinds)),
)
def test_orbax_refuses_a_target_of_another_kind(kinds, tmp_path):
    trees = [{"w": weight(kind)} for kind in kinds]
    with ocp.StandardCheckpointer() as checkpointer:
        for name, (saved, other) in {"there": trees, "back": trees[::-1]}.items():
            checkpointer.save(tmp_path / name, saved)
            checkpointer.wait_until_finished()
            for target in (other, jax.eval_shape(lambda tree: tree, other)):
                with pytest.raises(ValueError, match="codes_"):
                    checkpointer.restore(tmp_path / name, target)


@pytest.mark.thorough
def test_orbax_tells_plain_integers_apart_by_their_shapes(tmp_path):
    """In a process of its own, because Orbax leaves reads under way when it refuses a shape."""
    script = """if True:
        import sys, jax, numpy as np, orbax.checkpoint as ocp, portakern as pk
        w, checkpointer = np.ones((64, 16), np.float32), ocp.StandardCheckpointer()
        checkpointer.save(sys.argv[1], {"w": pk.quantize(w, "int4")})
        checkpointer.wait_until_finished()
        for format, size in (("int8", 32), ("int4", 16)):
            target = jax.eval_shape(lambda: {"w": pk.quantize(w, format, group_size=size)})
            try:
                checkpointer.restore(sys.argv[1], target)
            except ValueError as error:
                print(error)
    """
    assert run_python("-c", script, tmp_path / "w").count("the stored shape") == 2


def test_a_checkpoint_manager_restores_a_labelled_weight(tmp_path):
    tree = {"w": weight(like(format="nf4", rotation=32, outer=True))}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.PyTreeSave(tree))
        manager.wait_until_finished()
        how = ocp.checkpoint_utils.construct_restore_args(tree)
        restored = manager.restore(0, args=ocp.args.PyTreeRestore(tree, how))
    jax.tree.map(np.testing.assert_array_equal, restored, tree)


def test_nnx_carries_a_labelled_weight_outside_a_variable():
    model = nnx.Dict(w=nnx.data(w := weight(like(rotation=32, shift="offsets"))))
    jax.tree.map(np.testing.assert_array_equal, nnx.merge(*nnx.split(model))["w"], w)


X = np.ones((2, 256), np.float32)
USES = {
    "dequantize": lambda w: w.dequantize(),
    "matmul": lambda w: pk.matmul(X, w),
    "gated_mlp": lambda w: pk.gated_mlp(X, w, w, np.ones((16, 256), np.float32)),
    "ragged_dot": lambda w: pk.ragged_dot(X, jax.tree.map(lambda leaf: leaf[None], w), [2]),
    "loss": lambda w: pk.linear_cross_entropy(X, w, [0, 1]),
    "accelerate": lambda w: pk.accelerate(lambda w: X @ w)(w),
    "accelerate_lookup": lambda w: pk.accelerate(lambda w: w.T[jnp.arange(2)])(w),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", [INT4, like(rotation=32, reordered=True), like(scales="units")])
def test_a_tree_that_was_cast_is_refused_by_name(use, kind):
    cast = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), weight(kind, 256))
    with pytest.raises(ValueError, match=r"QuantizedArray\(int4.* codes are bfloat16, not uint32"):
        USES[use](cast)


@pytest.mark.parametrize(
    ("kind", "leaf"), [(like(outer=True), "outer_scales"), (like(scales="units"), "scale_units")]
)
def test_a_cast_of_only_the_floats_is_refused_where_their_dtype_is_fixed(kind, leaf):
    def cast(x):
        return x.astype(jnp.bfloat16) if jnp.issubdtype(x.dtype, jnp.floating) else x

    with pytest.raises(ValueError, match=f"{leaf} are bfloat16"):
        pk.matmul(X, jax.tree.map(cast, weight(kind, 256)))
