"""`explain`, and its agreement with lowering where the choice depends on the sharding."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.helpers import assert_close, compiled, native_calls
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import portakern as pk

X = np.arange(32, dtype=np.float32).reshape(4, 8)
W = np.arange(64, dtype=np.float32).reshape(8, 8) / 64


def summary(records):
    return [(record.op, record.direction, record.kernel) for record in records]


class Model(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.asarray(W))
        self.calls = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return pk.matmul(x, self.w[...])

    def loss(self, x):
        return self(x).sum()


def test_types_stand_for_arrays_on_any_platform():
    x = jax.ShapeDtypeStruct((2**20, 2**10), jnp.bfloat16)
    w = jax.eval_shape(lambda: pk.quantize(jnp.ones((2**10, 64)), "int4"))
    (here,) = pk.explain(pk.matmul, x, w)
    assert (here.op, here.kernel, here.platform) == ("matmul", "native", "cpu")
    assert here.rejected.keys() == {"cuda", "cublas", "mosaic_gpu", "mosaic_tpu"}
    for platform in ("tpu", "rocm", "acme"):
        (there,) = pk.explain(pk.matmul, x, w, platform=platform)
        assert there.rejected["native"] == f"it runs on cpu, not {platform}"


def test_calls_are_found_in_order_inside_control_flow():
    def f(x):
        x = jax.lax.scan(lambda x, _: (jax.checkpoint(pk.rms_norm)(x), None), x, length=2)[0]
        x = jax.lax.cond(x[0, 0] > 0, lambda: pk.matmul(x, W), lambda: x)
        return jax.lax.platform_dependent(x, tpu=pk.rms_norm, default=pk.layer_norm)

    assert [r.op for r in pk.explain(f, X)] == ["rms_norm", "matmul", "layer_norm"]
    assert [r.op for r in pk.explain(f, X, platform="tpu")] == ["rms_norm", "matmul", "rms_norm"]


def test_derivatives_have_their_own_records():
    def f(q):
        return pk.dot_product_attention(q, q, q).sum()

    q, op = X.reshape(1, 2, 2, 8), "dot_product_attention"
    forward = op, "forward", "native"
    assert summary(pk.explain(jax.grad(f), q)) == [forward, (op, "backward", "native")]
    assert summary(pk.explain(jax.jacfwd(f), q)) == [forward, (op, "tangent", "xla")]


@pytest.mark.parametrize("make", [Model, lambda: nnx.eval_shape(Model)], ids=["real", "abstract"])
def test_flax_modules_are_traced_and_left_alone(make):
    model = make()
    before = jax.tree.leaves(model)
    for fn, *args in [(model, X), (model.loss, X), (Model.loss, model, X)]:
        assert summary(pk.explain(fn, *args)) == [("matmul", "forward", "native")]
    assert all(a is b for a, b in zip(jax.tree.leaves(model), before, strict=True))


def test_it_prints_as_a_table():
    def f(x):
        return pk.matmul(pk.matmul(pk.matmul(x, W), W), W, implementation="xla")

    nvidia = [f"{name}: it runs on cuda, not cpu" for name in ("cuda", "cublas", "mosaic_gpu")]
    absent = "; ".join(["mosaic_tpu: it runs on tpu, not cpu", *nvidia])
    assert str(pk.explain(f, X)).splitlines() == [
        "op      calls  kernel  rejected",
        f"matmul  2      native  {absent}",
        f"matmul  1      xla     {absent}; native: xla was asked for",
    ]
    assert str(pk.explain(jnp.sin, X)) == "op  calls  kernel  rejected"


def test_it_follows_use_and_raises_as_lowering_would():
    jitted = jax.jit(pk.matmul)
    assert pk.explain(jitted, X, W)[0].kernel == "native"
    with pk.use("xla"):
        assert pk.explain(jitted, X, W)[0].kernel == "xla"
    with pytest.raises(ValueError, match="on tpu: it runs on cpu, not tpu"):
        pk.explain(lambda x: pk.matmul(x, W, implementation="native"), X, platform="tpu")


def test_bad_arguments():
    with pytest.raises(ValueError, match="platform must be a name"):
        pk.explain(pk.rms_norm, X, platform=jax.devices()[0])
    with pytest.raises(ValueError, match="fn must be a function, got ndarray"):
        pk.explain(X, X)


def sharded(first, second):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(first, second))
    return jax.device_put(X, NamedSharding(mesh, P("a")))


def product(x):
    return pk.matmul(x, W)


def mapped(axes):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    return jax.shard_map(product, mesh=mesh, in_specs=P("a"), out_specs=P("a"), axis_names=axes)


@pytest.mark.parametrize(
    ("f", "kinds", "kernel"),
    [
        (lambda: product, (AxisType.Auto, AxisType.Auto), "native"),
        (lambda: product, (AxisType.Explicit, AxisType.Explicit), "native"),
        (lambda: product, (AxisType.Explicit, AxisType.Auto), "xla"),
        (lambda: mapped({"a", "b"}), (AxisType.Auto, AxisType.Auto), "native"),
        (lambda: mapped({"a"}), (AxisType.Auto, AxisType.Auto), "xla"),
    ],
    ids=["automatic", "explicit", "mixed", "manual", "partly_manual"],
)
def test_it_agrees_with_lowering_on_every_kind_of_mesh(f, kinds, kernel):
    x = sharded(*kinds)
    program, (record,) = compiled(f(), x), pk.explain(f(), x)
    assert_close(program(x), X @ W)
    assert "all-gather" not in program.as_text()
    assert record.kernel == kernel
    assert bool(native_calls(program.as_text())) == (kernel == "native")
    assert kernel == "native" or "automatic sharding" in record.rejected["native"]


@pytest.mark.usefixtures("restored_registry")
def test_automatic_sharding_keeps_the_kernel_on_other_platforms():
    pk.register("rms_norm", platform="tpu", name="vendor", forward=lambda x: -x)
    mesh = jax.sharding.AbstractMesh((8,), ("a",), (AxisType.Auto,))
    x = jax.ShapeDtypeStruct((8, 4), jnp.float32, sharding=NamedSharding(mesh, P("a")))
    (record,) = pk.explain(pk.rms_norm, x, platform="tpu")
    assert record.kernel == "vendor"
    lowered = jax.jit(pk.rms_norm).trace(x).lower(lowering_platforms=("tpu",))
    assert re.search(r"negate .*tensor<1x4xf32>", lowered.as_text())


def test_an_automatically_sharded_export_holds_the_portable_form():
    x = sharded(AxisType.Auto, AxisType.Auto)
    exported = jax.export.export(jax.jit(product))(x)
    assert "custom_call @P" not in exported.mlir_module()
    assert_close(exported.call(x), X @ W)


def test_xla_takes_many_rows_by_a_tiny_weight_unless_native_is_asked_for():
    x = np.tile(X, (1024, 1))
    (record,) = pk.explain(pk.matmul, x, W)
    assert (record.kernel, record.rejected["native"][:13]) == ("xla", "XLA is faster")

    def forced(x, w):
        return pk.matmul(x, w, implementation="native")

    assert native_calls(compiled(forced, x, W).as_text())
    assert_close(forced(x, W), x @ W)
    with pk.use("native"):
        assert summary(pk.explain(pk.matmul, x, W)) == [("matmul", "forward", "native")]
