"""`pk.quantize_weights`, and its results under `pk.accelerate`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from dispatch.helpers import restoring_registry
from flax import linen, nnx
from layers.support import Transformer, assert_close, build, jit, normal
from rewrite.support import calls, integers, reasons
from rewrite.weight_cases import CASES, TOKENS, D, X, layer, names, scanned

import portakern as pk

pytestmark = pytest.mark.usefixtures("unoptimised")


def is_quantized(leaf):
    return isinstance(leaf, pk.QuantizedArray)


def dequantized(tree):
    expand = lambda x: x.dequantize(x.dtype) if is_quantized(x) else x  # noqa: E731
    return jax.tree.map(expand, tree, is_leaf=is_quantized)


def formats(tree):
    return [x.format for x in jax.tree.leaves(tree, is_leaf=is_quantized) if is_quantized(x)]


def types(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def check(function, packed, *args, tolerance=2e-5):
    """It gives what the function gives on the values that the codes stand for, and expands none."""
    assert "dequantize" not in reasons(function, packed, *args)
    both = jit(lambda w, *a: (pk.accelerate(function)(w, *a), function(dequantized(w), *a)))
    assert_close(*both(packed, *args), tolerance)


def dense(weights, x):
    for name in sorted(weights):
        x = layer(x, weights[name]["kernel"]) + weights[name]["bias"]
    return x


DENSE = {name: {"kernel": normal(D, D, seed=i), "bias": normal(D)} for i, name in enumerate("ab")}


@pytest.mark.parametrize("name", names())
def test_groups_run_along_the_contracted_axes_and_an_op_gets_the_codes(name):
    function, shape, rows, ops = CASES[name]
    # Each column has its own magnitude, so a group along any other axis would lose the small ones.
    columns = [1 if axis in rows else size for axis, size in enumerate(shape)]
    magnitudes = 0.2 * 0.01 ** integers(3, *columns).astype(np.float32)
    w = normal(*shape) * magnitudes
    packed = pk.quantize_weights(function, w, X, format="int8")
    assert (packed.format, packed.shape) == ("int8", shape)
    assert (np.abs(packed.dequantize() - w) < 0.03 * magnitudes).all()
    assert calls(pk.accelerate(function), packed, X) == ops
    check(function, packed, X)


@pytest.mark.thorough
def test_options_are_those_of_quantize_and_the_dtype_is_kept():
    w, x = jnp.asarray(normal(24, 64), jnp.bfloat16), jnp.asarray(normal(3, 64), jnp.bfloat16)
    function = lambda w, x: x @ w.T + w[TOKENS[0]].sum(1)[:, None]  # noqa: E731
    options = {"group_size": 16, "zero_point": "float", "rotation": 32}
    packed = pk.quantize_weights(function, w, x, format="int3", **options)
    expected = pk.quantize(w.T, "int3", **options).dequantize().T
    np.testing.assert_array_equal(packed.dequantize(), expected)
    check(function, packed, x, tolerance=0.03)


@pytest.mark.parametrize("mode", ["fill", pytest.param("clip", marks=pytest.mark.thorough)])
def test_a_look_up_treats_indices_out_of_range_as_the_code_does(mode):
    function = functools.partial(jnp.take, axis=0, mode=mode)
    tokens = np.array([0, 47, -1, 48, -49], np.int32)
    check(function, pk.quantize_weights(function, normal(48, D), tokens, format="int8"), tokens)


def test_any_other_use_gets_the_floats_and_is_reported():
    function = lambda w, x: x @ w + jnp.square(w).sum()  # noqa: E731
    packed = pk.quantize(normal(D, D), "int8")
    assert "expanded for `square`" in reasons(function, packed, X)
    assert_close(jit(pk.accelerate(function))(packed, X), function(packed.dequantize(), X))


def test_input_format_and_gradients_reach_the_op():
    packed = pk.quantize(normal(D, D), "int8")
    fast = pk.accelerate(lambda w, x: jnp.einsum("btd,df->btf", x, w), input_format="int8")
    by_hand = lambda w, x: pk.matmul(x, w, input_format="int8")  # noqa: E731
    both = [jax.value_and_grad(lambda x, f=f: jnp.sin(f(packed, x)).sum()) for f in (fast, by_hand)]
    assert_close(*jit(lambda x: [f(x) for f in both])(X))


def mixed(w, x):
    x = x + w["table"][TOKENS] + w["types"][TOKENS % 2] + w["bias"]
    x = x @ (w["shifted"] + 2) @ w["kernel"] @ (w["with_gains"] * w["gains"][None])
    convolve = functools.partial(
        jax.lax.conv_general_dilated, window_strides=[1], padding="SAME", dimension_numbers=NWC
    )
    x = convolve(x, w["depthwise"], feature_group_count=D)
    x = convolve(convolve(x, w["grouped"], feature_group_count=2), jnp.flip(w["flipped"], 0))
    return convolve(convolve(x, w["convolution"]), w["narrow"]), w["steps"], w["name"]


NWC = ("NWC", "WIO", "NWC")
MIXED_SHAPES = {
    **dict.fromkeys(("shifted", "kernel", "with_gains", "unused"), (D, D)),
    **dict.fromkeys(("convolution", "flipped"), (3, D, D)),
    "table": (48, D),
    "types": (2, D),
    "bias": (1, 3, D),
    "gains": (D,),
    "depthwise": (9, 1, D),
    "grouped": (4, 16, D),
    "narrow": (3, D, 3),
}
MIXED = {name: normal(*shape) / 8 for name, shape in MIXED_SHAPES.items()}
MIXED |= {"steps": np.arange(3), "name": "words"}
LEFT = ["shifted", "unused", "depthwise", "narrow"]


def test_weights_of_products_and_large_tables_are_chosen_and_the_others_are_listed():
    with pytest.warns(UserWarning, match="left these weights as floats") as warned:
        packed = pk.quantize_weights(mixed, MIXED, X, format="int8")
    chosen = {name for name in MIXED if packed[name] is not MIXED[name]}
    assert chosen == {"table", "kernel", "with_gains", "grouped", "flipped", "convolution"}
    (warning,) = warned
    depthwise, narrow, shifted, unused = str(warning.message).splitlines()[1:]
    assert depthwise == "  depthwise [9, 1, 32]: its convolution is depthwise"
    assert narrow.startswith("  narrow [3, 32, 3]: its convolution is so narrow")
    assert shifted.startswith("  shifted [32, 32]: it goes into `add` at ")
    assert unused.startswith("  unused [32, 32]: no result depends")
    assert warning.filename == __file__

    fast = jit(lambda: pk.accelerate(mixed)(packed, X)[0])()
    assert_close(fast, jit(lambda: mixed(dequantized(packed), X)[0])())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("patterns", [{"exclude": LEFT}, {"include": "kernel"}])
def test_a_weight_that_was_not_asked_for_is_not_listed(patterns):
    assert formats(pk.quantize_weights(mixed, MIXED, X, format="int8", **patterns))


def test_a_convolution_that_a_rotation_does_not_fit_stays_floats():
    def function(w, x):
        return CASES["few windows"].function(w["convolution"], x @ w["kernel"])

    weights = types({"convolution": normal(3, 3, 4, 24), "kernel": normal(D, D)})
    with pytest.warns(UserWarning, match="the rotation of 32 does not divide its 36 rows"):
        packed = pk.quantize_weights(function, weights, X, format="int8", rotation=32)
    assert formats(packed) == ["int8"]


def test_input_format_reaches_a_convolution_of_any_size():
    function, shape, *_ = CASES["many windows"]
    packed = pk.quantize_weights(function, normal(*shape), X, format="int8")
    fast = pk.accelerate(function, input_format="int8")
    assert calls(fast, packed, X) == {"matmul": 1}
    assert_close(jit(fast)(packed, X), function(packed.dequantize(), X), 0.03)


@pytest.mark.parametrize("has_kernel", [False, True])
def test_a_users_op_gets_the_codes_unless_it_has_a_kernel_for_floats(has_kernel):
    with restoring_registry():
        project = pk.op(lambda x, w: jnp.tanh(pk.matmul(x, w)), name="project")
        if has_kernel:
            pk.register(project, platform="cpu", name="own", forward=lambda x, w: jnp.tanh(x @ w))
        function = lambda w, x: project(x, w)  # noqa: E731
        packed = pk.quantize_weights(function, normal(D, D), X, format="int8", calibration=[(X,)])
        fast = pk.accelerate(function)
        assert calls(fast, packed, X) == {"project" if has_kernel else "matmul": 1}
        assert ("dequantize" in reasons(function, packed, X)) == has_kernel
        assert_close(jit(fast)(packed, X), function(packed.dequantize(), X))


def test_patterns_choose_weights_and_a_second_call_takes_the_rest():
    quantize = functools.partial(pk.quantize_weights, dense)
    first = quantize(types(DENSE), X, format="int8", include="*.kernel", exclude=["a"])
    assert formats(first) == ["int8"]
    assert formats(quantize(first, X, format="int4")) == ["int4", "int8"]


def test_orbax_restores_it_into_a_target_made_from_types(tmp_path):
    function, shape, *_ = CASES["into heads"]
    quantize = functools.partial(pk.quantize_weights, lambda w, x: function(w["q"], x))
    weights = {"q": normal(*shape)}
    packed, target = (quantize(w, X, format="int8") for w in (weights, types(weights)))
    assert jax.eval_shape(lambda w: quantize(w, X, format="int8"), weights)["q"].shape == shape
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", packed)
        checkpointer.wait_until_finished()
        assert_close(checkpointer.restore(tmp_path / "weights", target), packed, 0)


@pytest.mark.thorough
def test_orbax_restores_an_nnx_model(tmp_path):
    make = lambda rngs: nnx.LinearGeneral(D, (2, 8), rngs=rngs)  # noqa: E731
    packed, target = (
        pk.quantize_weights(lambda model, x: model(x), model, X, format="int8")
        for model in (build(make), nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(packed))
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "model", nnx.state(target))
    assert_close(
        pk.accelerate(nnx.merge(nnx.graphdef(target), state))(X), pk.accelerate(packed)(X), 0
    )


def test_an_nnx_model_is_copied_with_its_ties_and_its_cache_stays_floats():
    class Model(nnx.Module):
        def __init__(self):
            self.first = self.second = nnx.Param(jnp.asarray(normal(D, D)))
            self.keys, self.calls = nnx.Cache(jnp.asarray(normal(D, D))), nnx.Variable(jnp.int32(0))

        def __call__(self, x):
            self.calls[...] += 1
            return layer(layer(layer(x, self.first[...]), self.second[...]), self.keys[...])

    model = Model()
    packed = pk.quantize_weights(Model.__call__, model, X, format="int8", include="first")
    assert packed.first is packed.second
    assert (formats(model), formats(packed.first), formats(packed.keys)) == ([], ["int8"], [])
    assert_close(pk.accelerate(packed)(X), model(X), 0.3)
    assert (int(packed.calls[...]), formats(packed.first)) == (1, ["int8"])


def linen_model():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            boxed = linen.with_partitioning(linen.initializers.zeros, (None, None))
            x += linen.MultiHeadDotProductAttention(4)(linen.LayerNorm()(x))
            return x + linen.Dense(D, kernel_init=boxed)(x), None

    class Model(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            embed = linen.Embed(48, D)
            options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
            blocks = linen.scan(Block, metadata_params={linen.PARTITION_NAME: None}, **options)
            return embed.attend(blocks()(embed(tokens), None)[0])

    return Model().apply, filled(jax.eval_shape(Model().init, jax.random.key(0), TOKENS)), 6


def nnx_model():
    return lambda model, tokens: model(tokens % 24), build(Transformer), 7


def nnx_scanned_model():
    def function(layers, tokens):
        step = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return step(jax.nn.one_hot(tokens % D, D), layers)

    make = nnx.vmap(lambda key: nnx.Linear(D, D, rngs=nnx.Rngs(key)))
    return function, build(lambda rngs: make(jax.random.split(rngs(), 2))), 1


def equinox_model():
    eqx = pytest.importorskip("equinox")

    def make(key):
        parts = eqx.nn.Embedding(48, D, key=key), eqx.nn.MLP(D, D, D, 1, key=key)
        return eqx.nn.Sequential(parts)

    arrays, rest = eqx.partition(
        eqx.filter_eval_shape(make, jax.random.key(0)), lambda x: hasattr(x, "shape")
    )
    model = eqx.combine(filled(arrays), rest)
    return lambda model, tokens: jax.vmap(jax.vmap(model))(tokens), model, 3


def haiku_model():
    hk = pytest.importorskip("haiku")
    model = hk.transform(lambda tokens: hk.nets.MLP([D, D])(hk.Embed(48, D)(tokens)))
    weights = filled(jax.eval_shape(model.init, jax.random.key(0), TOKENS))
    return lambda weights, tokens: model.apply(weights, None, tokens), weights, 3


def filled(tree):
    return jax.tree.map(lambda x: jnp.asarray(0.3 * normal(*x.shape)), tree)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "make", [linen_model, nnx_model, nnx_scanned_model, equinox_model, haiku_model]
)
def test_each_librarys_tree_is_kept(make):
    function, weights, count = make()
    packed = pk.quantize_weights(function, weights, TOKENS, format="int8")
    assert formats(packed) == ["int8"] * count
    assert jax.tree.structure(dequantized(packed)) == jax.tree.structure(weights)
    assert "dequantize" not in reasons(function, packed, TOKENS)
    fast = jit(lambda: pk.accelerate(function)(packed, TOKENS))()
    assert_close(fast, jit(lambda: function(dequantized(packed), TOKENS))())


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_weight_stays_sharded(kind):
    mesh = jax.make_mesh((2,), ("model",), (getattr(jax.sharding.AxisType, kind),))
    function, w = CASES["into heads"].function, normal(4, D, 8)
    expected = pk.quantize_weights(function, w, X, format="int8")
    with jax.set_mesh(mesh):
        packed = pk.quantize_weights(function, jax.device_put(w, jax.P("model")), X, format="int8")
        assert "dequantize" not in reasons(function, packed, X)
        result = jit(pk.accelerate(function))(packed, X)
    assert packed.codes.sharding.spec[0] == "model"
    assert_close(packed, expected, 0)
    assert_close(result, function(expected.dequantize(), X))


@pytest.mark.thorough
@pytest.mark.parametrize("columns", [True, False])
def test_a_shard_map_gets_its_shard_of_the_codes(columns):
    def function(w, x):
        if columns:
            body, specs = layer, (jax.P(), jax.P(None, "model"), jax.P(None, None, "model"))
        else:
            body = lambda x, w: jax.lax.psum(x @ w, "model")  # noqa: E731
            specs = jax.P(None, None, "model"), jax.P("model"), jax.P()
        mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
        return jax.shard_map(body, mesh=mesh, in_specs=specs[:2], out_specs=specs[2])(x, w)

    x = normal(2, 3, 64)
    check(function, pk.quantize_weights(function, normal(64, D), x, format="int8"), x)


def test_a_jitted_function_takes_them_too():
    packed = pk.quantize_weights(jax.jit(scanned), normal(3, D, D) / 6, X, format="int8")
    assert_close(pk.accelerate(jax.jit(scanned))(packed, X), scanned(packed.dequantize(), X))


def test_without_accelerate_the_error_names_it():
    function = lambda w, x: x @ w.T  # noqa: E731
    packed = pk.quantize_weights(function, types(normal(D, D)), X, format="int8")

    def in_our_layer(w, x):
        embed = pk.nnx.Embed(D, D, rngs=nnx.Rngs(0))
        embed.embedding.set_value(w)
        return embed(TOKENS)

    for misuse in (function, lambda w, x: pk.matmul(x, w), in_our_layer):
        with pytest.raises((AttributeError, ValueError), match=r"through pk\.accelerate"):
            jax.eval_shape(misuse, packed, X)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "int9"}, "format must be one of"),
        ({"include": "c"}, "include pattern 'c' matches no weight.*'a.kernel', 'b.kernel'"),
        ({"exclude": "*"}, "leave no float weight"),
        ({"rotation": 64}, "does not divide the rows of a.kernel, 32"),
        ({"input_format": "int8"}, "Give `input_format` to pk.accelerate"),
        ({"fn": lambda weights, x: dense(DENSE, x)}, "none of the 4 float arrays"),
        ({"fn": None}, "fn must be a function"),
        ({"weights": jax.tree.map(lambda w: w * np.nan, DENSE)}, "a.kernel holds NaN"),
        ({"calibration": []}, "it is empty"),
        ({"calibration": 3}, "iterable of tuples like args.*got int"),
        ({"calibration": [X]}, r"\[\(tokens,\), ...\]; one of its items is a ndarray"),
        ({"calibration": [(X, X)]}, "one of its tuples has 2"),
        ({"calibration": [(X,)], "weights": types(DENSE)}, "needs the values in weights"),
        ({"calibration": [(X * np.nan,)]}, "gives a.kernel an input that holds NaN"),
    ],
)
def test_bad_arguments(changes, message):
    options = {"fn": dense, "weights": DENSE, "format": "int8"} | changes
    with pytest.raises((ValueError, TypeError), match=message):
        pk.quantize_weights(options.pop("fn"), options.pop("weights"), X, **options)
