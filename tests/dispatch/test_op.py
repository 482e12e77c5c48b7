"""`pk.op`. tests/outside takes such an op through every transformation."""

import copy
import functools
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.commands import command
from dispatch.helpers import assert_close, compiled, native_calls
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import portakern as pk
from portakern._dispatch import registry

pytestmark = pytest.mark.usefixtures("restored_registry")
X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)


def shifted(x, offset=None, *, gain=2.0):
    """Its docstring."""
    y = x if gain is None else x * gain
    return y if offset is None else y + offset


def run(function, *args):
    return compiled(function, *args)(*args)


def test_the_built_in_ops_are_ops_and_still_serve_as_functions():
    for name, op in registry.ops().items():
        if name in pk.__all__:
            assert getattr(pk, name) is op
            assert isinstance(op, pk.Op)
            assert (op.__name__, ">>>" in op.__doc__) == (name, True)
            assert "implementation" in inspect.signature(op).parameters
            assert pickle.loads(pickle.dumps(op)) is copy.deepcopy(op) is op
    assert jax.jit(pk.hadamard, static_argnames="block_size")(X, 2).shape == X.shape


@pytest.mark.parametrize("define", [pk.op, pk.op(), functools.partial(pk.op, name="shifted")])
def test_it_is_a_function_or_a_decorator(define):
    op = define(shifted)
    assert (op.name, op.arrays, op.options) == ("shifted", ("x", "offset"), {"gain": 2.0})
    assert op.__doc__ == "Its docstring."
    assert str(inspect.signature(op)) == "(x, offset=None, *, gain=2.0, implementation=None)"
    assert_close(op(offset=X, x=X), jnp.asarray(3 * X))


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ((X.astype(jnp.bfloat16), 0.5), {}),
        ((np.arange(3, dtype=np.int32),), {"gain": 1}),
        ((np.arange(3, dtype=np.int32),), {"gain": 1.0}),
        ((X,), {"gain": None}),
        ((X, None), {"gain": X[0]}),
        ((np.zeros((0, 3), np.float32),), {}),
    ],
)
def test_it_gives_the_functions_values_and_dtype(args, options):
    op = pk.op(shifted)
    op(np.arange(3, dtype=np.int32), gain=True)  # an equal setting, whose trace must not be reused
    expected = shifted(jnp.asarray(args[0]), *args[1:], **options)
    np.testing.assert_array_equal(op(*args, **options), expected, strict=True)


def test_kernels_are_chosen_as_for_a_built_in_op():
    op, seen = pk.op(shifted), []
    fields = {"platform": "cpu", "forward": lambda x, offset: -x, "supports": seen.append}
    pk.register(op, name="negative", **fields)
    assert_close(op(X), jnp.asarray(-X))
    assert (seen[0].op, seen[0].arrays[1], seen[0].options) == ("shifted", None, {"gain": 2.0})
    assert isinstance(seen[0], pk.Call)
    with pk.use("xla"):
        assert_close(op(X), jnp.asarray(2 * X))
    (record,) = pk.explain(lambda x: op(x, gain=3.0), X)
    assert record.rejected == {"negative": "it does not take gain"}
    with pytest.raises(ValueError, match="cannot run this shifted on cpu: it does not take gain"):
        op(X, gain=3.0, implementation="negative")


def ranked(layer, x, *, gain=1.0):
    y = jnp.tanh(x @ layer["w"] + layer["b"]) * gain
    return {"best": y.argmax(-1), "total": y.sum(), "y": y}


LAYER = {"w": X.T[:, :3], "b": X[0, :3]}


def slopes(f):
    def loss(layer, x, gain):
        found = f(layer, x, gain=gain)
        return found["total"] * jnp.take_along_axis(found["y"], found["best"][:, None], 1).sum()

    return jax.grad(loss, (0, 1, 2))


@pytest.mark.parametrize(
    "transform",
    [
        slopes,
        lambda f: lambda *args: jax.jvp(lambda x: f(args[0], x)["y"], args[1:2], args[1:2]),
        lambda f: lambda layer, x, g: jax.vmap(slopes(f), (None, 0, None))(layer, x[:, None], g),
        pytest.param(lambda f: jax.jacrev(slopes(f), 2), marks=pytest.mark.thorough),
        pytest.param(lambda f: jax.jacfwd(slopes(f), 2), marks=pytest.mark.thorough),
    ],
)
def test_pytrees_integer_results_and_array_options_are_differentiated(transform):
    args = LAYER, X, np.float32(1.5)
    assert_close(run(transform(pk.op(ranked)), *args), run(transform(ranked), *args))


def test_a_backward_kernel_gets_and_gives_pytrees():
    def backward(cotangent, saved, layer, x):
        assert (cotangent.keys(), len(saved)) == ({"best", "total", "y"}, 3)
        return jax.tree.map(lambda leaf: jnp.full_like(leaf, cotangent["total"]), layer), None

    op = pk.op(ranked)
    pk.register(op, platform="cpu", name="flat", forward=ranked, backward=backward)
    got, right = (
        run(jax.grad(lambda *args, f=f: 7 * f(*args)["total"], (0, 1)), LAYER, X)
        for f in (op, ranked)
    )
    assert_close(got, (jax.tree.map(lambda leaf: jnp.full_like(leaf, 7), LAYER), right[1]))


def test_the_ops_that_it_calls_keep_their_kernels():
    @pk.op
    def normed(x, w):
        return pk.matmul(pk.rms_norm(x), w)

    w = pk.quantize(np.ones((6, 2), np.float32), "int8")
    step = jax.grad(lambda x: normed(x, w).sum())
    assert "portakern_norm_backward" in native_calls(jax.jit(step).lower(X).as_text())
    assert [(r.op, r.kernel, r.inside) for r in pk.explain(normed, X, w)] == [
        ("normed", "xla", None),
        ("rms_norm", "native", "normed"),
        ("matmul", "native", "normed"),
    ]
    portable = jax.jit(functools.partial(normed, implementation="xla"))
    assert not native_calls(portable.lower(X, w).as_text())


@pytest.mark.parametrize(("axes", "rows"), [(None, 4), ("(d),(d)->(d)", 1)])
def test_axes_say_what_stays_sharded(axes, rows):
    def forward(x, offset):
        shapes.append((x.shape, offset.shape))
        return shifted(x, offset)

    shapes, op = [], pk.op(shifted, axes=axes)
    pk.register(op, platform="cpu", name="watching", forward=forward)
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(AxisType.Explicit,))
    x = jax.device_put(X, NamedSharding(mesh, P("rows")))
    np.testing.assert_allclose(run(op, x, X[:1]), shifted(X, X[:1]), atol=1e-6)
    assert shapes == [((rows, 6), (1, 6))]


def test_defining_a_name_again_gives_a_new_op_and_the_old_keeps_its_kernels():
    old = pk.op(shifted)
    pk.register(old, platform="cpu", name="mine", forward=shifted)
    new = pk.op(shifted)
    assert [pk.explain(op, X)[0].kernel for op in (old, new)] == ["mine", "xla"]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("shifted", {}, "must be a function"),
        (lambda x: x, {}, "name must be one word"),
        (shifted, {"name": "matmul"}, "already has an op named 'matmul'"),
        (lambda *arrays: 0, {"name": "f"}, "must name each of its parameters"),
        (lambda *, gain: 0, {"name": "f"}, "must take an array"),
        (lambda x, implementation: 0, {"name": "f"}, "every op gains one"),
        (lambda x, *, sizes=[1]: 0, {"name": "f"}, "sizes is an option, so it must be hashable"),
        (shifted, {"axes": "d->d"}, "axes must be a signature such as"),
        (shifted, {"axes": "(d)->(d)"}, "must list each of its arrays: x, offset"),
        (shifted, {"axes": "(*d),(d)->(d)"}, "must star d everywhere"),
        (shifted, {"cases": 3}, "cases must be a sequence of calls"),
    ],
)
def test_a_bad_definition_says_what_would_work(function, arguments, message):
    before = registry.ops()
    with pytest.raises(ValueError, match=message):
        pk.op(function, **arguments)
    assert registry.ops() == before


def test_a_bad_call_says_what_would_work():
    op = pk.op(shifted, axes="(a,b),(b)->(a,b)")
    with pytest.raises(TypeError, match="unexpected keyword argument 'axis'"):
        pk.op(shifted, axis=0)
    with pytest.raises(TypeError, match=r"shifted\(x, .*unexpected keyword argument 'gian'"):
        op(X, gian=1)
    with pytest.raises(ValueError, match="gain is an option, so it must be hashable"):
        op(X, gain=[1])
    with pytest.raises(ValueError, match=r"do not fit x, which has the shapes"):
        op(X[0])
    with pytest.raises(jax.errors.ConcretizationTypeError) as caught:
        pk.op(lambda x, axis: x.sum(axis), name="total")(X, 0)
    assert "Make a setting keyword-only" in caught.value.__notes__[-1]


def only_float32(call):
    return None if call.arrays[0].dtype == np.float32 else "only float32"


@pytest.mark.parametrize("cases", [(), [(X, X)], lambda: [{"x": X, "gain": 3.0}]])
def test_check_fails_a_kernel_that_ignores_its_option(cases):
    op = pk.op(shifted, cases=cases)
    lazy = {"forward": lambda x, offset, gain: shifted(x, offset), "supports": only_float32}
    pk.register(op, platform="cpu", name="lazy", options=("gain",), **lazy)
    status, text = command("check", "--op=shifted", "--kernel=lazy")
    assert status == 1
    assert "lazy: shifted_" in text


def test_check_names_a_case_that_is_no_call():
    pk.op(shifted, cases=[(X,), (X, X.T)])
    status, text = command("check", "--op=shifted")
    assert status == 1
    assert "cases[1] of shifted must be a call of it" in text
