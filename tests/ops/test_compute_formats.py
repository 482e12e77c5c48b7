"""What a `compute_format` promises, beyond the conformance table."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.helpers import assert_close, compiled, native_calls
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import portakern as pk
from portakern._ops.matmul import oracle

pytestmark = pytest.mark.usefixtures("unoptimised")
FORMATS = ("bfloat16", "int8", "fp8")
KERNELS = [(f, k) for f in FORMATS for k in ("xla", "native") if (f, k) != ("fp8", "native")]
# What rounding both operands of one product costs, for normal values.
ERRORS = {"bfloat16": 0.0024, "int8": 0.009, "fp8": 0.037}


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape, np.float32)


def error(got, wanted):
    got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def three_products(multiply, x, w, cotangent):
    def run(x, w, cotangent):
        y, pull_back = jax.vjp(multiply, x, w)
        return y, *pull_back(cotangent)

    return jax.jit(run)(x, w, cotangent)


def rounding(format, kernel=None):
    return functools.partial(pk.matmul, compute_format=format, implementation=kernel)


def exact(x, w, cotangent):
    x, w, cotangent = (np.asarray(a, np.float64) for a in (x, w, cotangent))
    return x @ w, cotangent @ w.T, x.T @ cotangent


X, W, COTANGENT = normal(96, 128), normal(128, 80), normal(96, 80)
SIZES, LABELS = np.array([40, 56]), np.arange(96) % 80
OPS = {
    "matmul": pk.matmul,
    "gated_mlp": lambda x, w, **options: pk.gated_mlp(x, w / 8, w[::-1] / 8, w.T, **options),
    "ragged_dot": lambda x, w, **options: pk.ragged_dot(x, jnp.stack([w, -w]), SIZES, **options),
    "loss": lambda x, w, **options: pk.linear_cross_entropy(x, w / 8, LABELS, **options),
}


@pytest.mark.parametrize(("format", "kernel"), KERNELS)
def test_all_three_products_round_as_the_oracle_does(format, kernel):
    """The table allows every element a wrong level. Here only a rare one may be."""
    got = three_products(rounding(format, kernel), X, W, COTANGENT)
    y, pull_back = oracle.matmul(X.astype(float), W.astype(float), compute_format=format)
    wanted = y, *pull_back(COTANGENT.astype(float)).values()
    for ours, theirs, unrounded in zip(got, wanted, exact(X, W, COTANGENT), strict=True):
        assert error(ours, theirs.value) < ERRORS[format] / 30
        assert 0.7 < error(ours, unrounded) / ERRORS[format] < 1.3


@pytest.mark.parametrize(("format", "kernel"), KERNELS)
def test_tiny_and_huge_values_survive(format, kernel):
    arrays = X * np.float32(1e20), W * np.float32(1e-3), COTANGENT * np.float32(1e-28)
    for got, wanted in zip(
        three_products(rounding(format, kernel), *arrays), exact(*arrays), strict=True
    ):
        assert error(got, wanted) < 1.3 * ERRORS[format]


@pytest.mark.parametrize("kernel", ["xla", "native"])
def test_a_few_large_features_leave_the_others_their_levels(kernel):
    x = X.copy()
    x[:, 5] = 60
    w = W * (np.arange(128) != 5)[:, None]
    assert error(rounding("int8", kernel)(x, w), x @ w) < 0.04  # 0.14 with no rotation


@pytest.mark.parametrize("kernel", ["xla", "native"])
@pytest.mark.parametrize("axis", range(3))
def test_long_int8_sums_do_not_overflow(kernel, axis):
    rows, depth, columns = np.roll([140_000, 2, 2], axis)
    # The rotation makes all of a block's levels the largest where only its first value is set.
    signal = np.ones(140_000, np.float32) if axis == 0 else np.arange(140_000) % 64 == 0
    sides = [
        np.float32(signal) if size > 2 else np.ones(2, np.float32)
        for size in (rows, depth, columns)
    ]
    arrays = [np.outer(sides[i], sides[j]) for i, j in ((0, 1), (1, 2), (0, 2))]
    got = three_products(rounding("int8", kernel), *arrays)
    assert error(got[(2, 0, 1)[axis]], exact(*arrays)[(2, 0, 1)[axis]]) < 1e-4


@pytest.mark.parametrize(("format", "kernel"), KERNELS)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_what_is_not_finite_reaches_the_same_elements(format, kernel, value):
    for spoiled in range(3):
        arrays = [X.copy(), W.copy(), COTANGENT.copy()]
        arrays[spoiled][3, 70] = value
        with np.errstate(invalid="ignore"):
            wanted = exact(*arrays)
        got = three_products(rounding(format, kernel), *arrays)
        for ours, theirs in zip(got, wanted, strict=True):
            np.testing.assert_array_equal(np.isfinite(ours), np.isfinite(theirs))


def kept_bytes(function, rows=96):
    _, pull_back = jax.eval_shape(functools.partial(jax.vjp, function), normal(rows, 128), W)
    kept = [
        leaf for leaf in jax.tree.leaves(pull_back) if leaf.shape[:1] == (rows,) and leaf.ndim > 1
    ]
    return {leaf.dtype.itemsize for leaf in kept}


@pytest.mark.parametrize(("format", "size"), [("bfloat16", 2), ("int8", 1), ("fp8", 1)])
def test_the_backward_pass_keeps_its_activations_narrow(format, size):
    found = {
        name: kept_bytes(functools.partial(OPS[name], compute_format=format))
        for name in ("matmul", "gated_mlp", "ragged_dot")
    }
    assert found == {"matmul": {size}, "gated_mlp": {size, 2}, "ragged_dot": {2}}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("format", FORMATS)
def test_results_and_gradients_keep_their_dtypes(name, format):
    def run(x, w):
        y, pull_back = jax.vjp(functools.partial(OPS[name], compute_format=format), x, w)
        return y, *pull_back(y)

    for dtypes in (("float16", "float32"), ("float32", "bfloat16")):
        x, w = (a.astype(dtype) for a, dtype in zip((X, W), dtypes, strict=True))
        wanted = jax.eval_shape(OPS[name], x, w).dtype, x.dtype, w.dtype
        assert tuple(each.dtype for each in jax.eval_shape(run, x, w)) == wanted


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("unknown", ["int4", "float8", jnp.bfloat16, 8])
def test_an_unknown_format_gets_the_known_ones(name, unknown):
    with pytest.raises(
        ValueError, match="compute_format must be None or one of bfloat16, int8, fp8"
    ):
        OPS[name](X, W, compute_format=unknown)


@pytest.mark.parametrize("format", FORMATS)
def test_a_quantized_weight_is_not_rounded_again(format):
    w = pk.quantize(W, "int4")
    for input_format in (None, "int8"):
        multiply = functools.partial(pk.matmul, X, w, input_format=input_format)
        np.testing.assert_array_equal(multiply(compute_format=format), multiply())


def gradients_of(function):
    return jax.grad(lambda x, w: jnp.sin(function(x, w) / 16).sum(), (0, 1))


@pytest.mark.parametrize("name", OPS)
def test_checkpoint_scan_and_vmap_change_nothing(name):
    function = functools.partial(OPS[name], compute_format="int8")
    transformed = {
        "checkpoint": jax.checkpoint(function),
        "scan": lambda x, w: jax.lax.map(lambda x: function(x, w), x[None])[0],
        "vmap": lambda x, w: jax.vmap(function)(x[None], w[None])[0],
        "vmap of x": lambda x, w: jax.vmap(function, (0, None))(x[None], w)[0],
    }
    wanted = jax.jit(gradients_of(function))(X, W)
    for each in transformed.values():
        assert max(map(error, jax.jit(gradients_of(each))(X, W), wanted)) < 1e-3


@pytest.mark.parametrize("format", FORMATS)
def test_forward_derivatives_are_near_the_exact_ones(format):
    tangents = normal(96, 128, seed=1), normal(128, 80, seed=1)
    got = jax.jvp(rounding(format), (X, W), tangents)[1]
    assert error(got, tangents[0] @ W + X @ tangents[1]) < 1.3 * ERRORS[format]


def test_a_second_derivative_is_right_or_refused():
    def penalty(multiply):
        return jax.grad(lambda x: jnp.square(gradients_of(multiply)(x, W)[1]).sum())(X)

    assert error(penalty(rounding("bfloat16")), penalty(jnp.dot)) < 0.02
    with pytest.raises(TypeError, match="Use 'bfloat16' or None for second derivatives"):
        penalty(rounding("int8"))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", OPS)
def test_a_mesh_runs_the_kernels_on_its_shards(name, axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    function = gradients_of(functools.partial(OPS[name], compute_format="int8"))
    wanted = gradients_of(OPS[name])(X, W)
    with jax.set_mesh(mesh):
        x, w = jax.device_put((X, W), (NamedSharding(mesh, P("data")), NamedSharding(mesh, P())))
        program = compiled(function, x, w)
        errors = list(map(error, program(x, w), wanted))
    assert all(0.003 < each < 0.05 for each in errors), errors
    is_split_by_xla = (name, axis_type) == ("loss", AxisType.Auto)
    assert bool(native_calls(program.as_text())) != is_split_by_xla
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_for_any_number_of_rows_rounds_alike(format):
    function = jax.jit(gradients_of(rounding(format, "xla")))
    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 128"), X.dtype), W
    assert_close(jax.export.export(function)(*types).call(X, W), function(X, W))
