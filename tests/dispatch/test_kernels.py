"""The contract between dispatch and a vendor's `forward` and `backward`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.helpers import assert_close, compiled
from dispatch.op_table import plain_layer_norm
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import portakern as pk

pytestmark = pytest.mark.usefixtures("restored_registry")
RNG = np.random.default_rng(0)
X, W, SCALE, Q = (
    RNG.normal(size=shape).astype(np.float32) for shape in ((4, 3), (3, 2), (3,), (1, 3, 2, 4))
)


def register(op, **settings):
    pk.register(op, platform="cpu", name="vendor", priority=1, **settings)


def opaque(x):
    """The identity, which JAX cannot differentiate or vmap."""
    return jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def gradients(f, *args):
    function = jax.grad(lambda *args: jnp.sin(f(*args)).sum(), range(len(args)))
    return compiled(function, *args)(*args)


def on_batch(x):
    mesh = jax.make_mesh((4,), ("batch",), axis_types=(AxisType.Auto,))
    return jax.device_put(x, NamedSharding(mesh, P("batch")))


def test_a_forward_only_kernel_differentiates_through_the_portable_form():
    register("matmul", forward=lambda x, w: opaque(x @ w))
    assert_close(gradients(pk.matmul, X, W), gradients(jnp.matmul, X, W))
    forward, backward = pk.explain(jax.grad(lambda x: pk.matmul(x, W).sum()), X)
    assert (forward.kernel, backward.kernel) == ("vendor", "xla")
    assert backward.rejected["vendor"] == "it has no backward"


def test_backward_gets_the_result_and_orders_gradients_as_its_options():
    def backward(cotangent, saved, x, *, bias, epsilon, scale):
        (result,) = saved
        return result, bias * 0 + epsilon, None

    def forward(x, *, bias, epsilon, scale):
        return x * 2

    register("layer_norm", forward=forward, backward=backward, options=["bias", "epsilon", "scale"])
    got = jax.grad(lambda *args: pk.layer_norm(*args).sum(), (0, 1, 2))(X, SCALE, SCALE)
    d_scale = jax.grad(lambda scale: plain_layer_norm(X, scale, SCALE).sum())(SCALE)
    assert_close(got[:2], (X * 2, d_scale))
    np.testing.assert_array_equal(got[2], np.full(3, 1e-6, np.float32))


def test_the_portable_form_supplies_a_residual_that_the_kernel_lacks():
    def backward(cotangent, saved, query, key, value):
        return (query * 0 + saved[1][..., None],)

    register("dot_product_attention", forward=lambda q, k, v: v, backward=backward)
    got = jax.grad(lambda q: pk.dot_product_attention(q, Q, Q).sum())(Q)
    residual = jax.nn.logsumexp(np.einsum("btnh,bsnh->btns", Q, Q) / 2, -1)
    assert_close(got[..., 0], residual)


def test_a_kernel_registered_between_the_passes_does_not_see_them():
    # No kernel of rope has a backward, so its forward pass saves nothing for one.
    _, pull_back = jax.vjp(lambda x: pk.rope(x, np.arange(3)), Q)
    before = pull_back(Q)
    register("rope", forward=lambda x, positions: x, backward=lambda g, saved, *_: saved[0] * 2)
    assert_close(pull_back(Q), before)


@pytest.mark.parametrize(
    ("forward", "got"),
    [
        (lambda x: x.T, r"float32\[3, 4\]"),
        (lambda x: x.astype(jnp.float16), r"float16\[4, 3\]"),
        (lambda x: (x, x), r"float32\[4, 3\], float32\[4, 3\]"),
        (lambda x: None, ""),
        (lambda x: "done", "str"),
    ],
)
def test_a_wrong_result_names_the_kernel(forward, got):
    register("rms_norm", forward=forward)
    with pytest.raises(ValueError, match=rf"'vendor' returned \({got}\).*\(float32\[4, 3\]\)"):
        pk.rms_norm(X)


@pytest.mark.parametrize("gradient", [lambda x: x.T, lambda x: (x, x), lambda x: 0.0])
def test_a_wrong_gradient_names_the_kernel(gradient):
    register("rms_norm", forward=lambda x: x, backward=lambda cotangent, saved, x: gradient(x))
    with pytest.raises(ValueError, match="backward of the rms_norm kernel 'vendor' returned"):
        gradients(pk.rms_norm, X)


@pytest.mark.parametrize(("most_rows", "seen"), [(8, (8, 3)), (4, (4, 3))])
def test_vmap_folds_into_the_batch_or_else_loops(most_rows, seen):
    shapes = []

    def forward(x, w):
        shapes.append(x.shape)
        return opaque(x @ w)

    def supports(call):
        return "too many rows" if call.arrays[0].shape[0] > most_rows else None

    register("matmul", forward=forward, supports=supports)
    xs = np.stack([X, -X], axis=1)
    assert_close(jax.vmap(lambda x: pk.matmul(x, W, implementation="vendor"), 1, 1)(xs), xs @ W)
    assert shapes == [seen]


def test_a_kernel_gets_one_shard_under_automatic_sharding():
    register("rms_norm", forward=lambda x: x * x.shape[0])
    assert_close(pk.rms_norm(on_batch(X)), X)


def test_a_kernel_that_calls_python_runs_whole_under_automatic_sharding():
    register("rms_norm", forward=lambda x: opaque(x) * x.shape[0])
    assert_close(pk.rms_norm(on_batch(X)), X * 4)


def test_kernels_that_differ_only_in_a_constant_stay_apart_under_automatic_sharding():
    register("rms_norm", forward=lambda x, epsilon: x * np.full(3, epsilon), options=["epsilon"])
    both = jax.jit(lambda x: [pk.rms_norm(x, epsilon=epsilon) for epsilon in (2.0, 3.0)])
    assert_close(both(on_batch(X)), [X * 2, X * 3])
