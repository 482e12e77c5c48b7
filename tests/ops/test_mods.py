"""What the table cannot say about `score_mod` and `mask_mod`: errors, memory and skipped blocks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.helpers import assert_close, compiled, native_calls

import portakern as pk
from portakern._ops.attention import _checked

kernels = pytest.mark.parametrize("kernel", ["xla", "native"])
X = np.random.default_rng(0).standard_normal((2, 5, 2, 8), np.float32)


def dense(**mods):
    return pk.dot_product_attention(X, X, X, **mods)


def paged(**mods):
    cache = pk.PagedCache.empty(2, 16, 2, 8, device="cpu", dtype="float32")
    return pk.paged_attention(X[:, 0], cache, np.int32([[0], [1]]), np.int32([3, 5]), **mods)


def alibi(slopes):
    return lambda score, batch, head, query, key: score + slopes[head] * (key - query)


@pytest.mark.parametrize("attend", [dense, paged])
@pytest.mark.parametrize(
    ("name", "mod", "message"),
    [
        ("score_mod", lambda s, b, h, q, k: s * jnp.ones(3), r"one float.*got float32\[3\]"),
        ("score_mod", lambda s, b, h, q, k: q > k, r"one float.*got bool\[\]"),
        ("score_mod", lambda s, b, h, q, k: (s, s), r"one float.*got \("),
        ("score_mod", lambda s, b, h, q, k: None, "one float.*got None"),
        ("score_mod", np.zeros((5, 5)), "(?s)must be a function.*Pass an array as bias"),
        ("mask_mod", lambda b, h, q, k: q - k, r"one boolean.*got int32\[\]"),
        ("mask_mod", lambda b, h, q, k: jnp.arange(5) <= q, r"one boolean.*got bool\[5\]"),
        ("mask_mod", True, "must be a function.*Pass an array as mask"),
    ],
)
def test_a_wrong_result_is_refused_when_it_is_traced(attend, name, mod, message):
    with pytest.raises(ValueError, match=f"^{name}") as refusal:
        jax.eval_shape(lambda: attend(**{name: mod}))
    refusal.match(message)


@pytest.mark.parametrize(
    ("mod", "error"),
    [
        (lambda s, b, h, q, k: s if q > k else 0.0, jax.errors.TracerBoolConversionError),
        (alibi(np.ones(2)), jax.errors.TracerArrayConversionError),
        (lambda b, h, q, k: q > k, TypeError),
    ],
)
def test_an_error_inside_a_mod_says_how_it_is_called(mod, error):
    with pytest.raises(error, match=r"calls score_mod\(score, batch, head, .*traced scalars"):
        dense(score_mod=mod)


def test_a_primitive_that_the_kernel_lacks_is_declined_by_name():
    def attend(**options):
        return dense(score_mod=lambda s, b, h, q, k: jnp.arctan(s), **options)

    with pytest.raises(ValueError, match="cannot run atan, which score_mod uses"):
        attend(implementation="native")
    weights = jax.nn.softmax(np.arctan(np.einsum("btnh,bsnh->bnts", X, X) / 8**0.5))
    assert_close(attend(), np.einsum("bnts,bsnh->btnh", weights, X))


def test_a_new_closure_of_the_same_code_compiles_nothing_and_reads_its_own_arrays():
    first = dense(score_mod=alibi(jnp.zeros(2)))
    programs = _checked._cache_size()
    second = dense(score_mod=alibi(jnp.ones(2)))
    assert _checked._cache_size() == programs
    assert_close(first, dense())
    assert_close(second, dense(bias=np.float32(np.arange(5) - np.arange(5)[:, None])))


@kernels
def test_memory_grows_linearly_with_the_length(kernel):
    def loss(query, key, value, table, documents):
        def score_mod(score, b, h, q, k):
            return jnp.tanh(score) + table[jnp.clip(k - q, -16, 15), h] + table[(q ^ k) % 32, h]

        def mask_mod(b, h, q, k):
            return documents[q] == documents[k]

        mods = {"score_mod": score_mod, "mask_mod": mask_mod, "implementation": kernel}
        return pk.dot_product_attention(query, key, value, **mods).sum()

    def scratch(length):
        arrays = [jax.ShapeDtypeStruct((1, length, 2, 32), jnp.float32)] * 3
        arrays += np.zeros((32, 2), np.float32), np.zeros(length, np.int32)
        program = compiled(jax.grad(loss, (0, 1, 2, 3)), *arrays)
        return program.memory_analysis().temp_size_in_bytes

    short, long = scratch(2048), scratch(20480)
    assert long <= 11 * short
    assert long <= 10 * (20480 * 2 * 32 * 4)


@kernels
def test_a_block_that_the_mask_hides_is_not_read(kernel, optimised):
    """A hidden key in a block that is computed has a weight of 0, and 0 times NaN is NaN."""
    query, key, value = np.random.default_rng(0).standard_normal((3, 1, 3072, 1, 8), np.float32)

    def with_gradients(key, value):
        def attend(query):
            ends = {"mask_mod": lambda b, h, q, k: (k < 4) | (k >= 3068), "implementation": kernel}
            return pk.dot_product_attention(query, key, value, **ends)

        out, pull_back = jax.vjp(attend, query[:, :1024])
        return out, pull_back(out)

    is_far = (abs(np.arange(3072) - 1536) < 400)[:, None, None]
    program = compiled(with_gradients, key, value)
    assert_close(program(*np.where(is_far, np.nan, [key, value])), program(key, value))


@kernels
def test_an_export_takes_any_length_and_gives_gradients(kernel):
    def attend(x, slopes, **options):
        mods = {"score_mod": alibi(slopes), "mask_mod": lambda b, h, q, k: (q - k) % 3 != 1}
        return pk.dot_product_attention(x, x, x, **mods, **options)

    def plain(x, slopes):
        distances = np.arange(5) - np.arange(5)[:, None]
        bias = slopes[:, None, None] * distances
        return jax.nn.dot_product_attention(x, x, x, bias, -distances % 3 != 1)

    slopes = np.float32([0.5, 0.25])
    shape = jax.export.symbolic_shape("batch, length, 2, 8")
    names = ["portakern_attention", "portakern_attention_backward"]

    def gradients(attend):
        return jax.grad(lambda *arrays: jnp.sin(attend(*arrays)).sum(), (0, 1))

    exported = jax.export.export(
        jax.jit(gradients(functools.partial(attend, implementation=kernel))),
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call(name) for name in names],
    )(jax.ShapeDtypeStruct(shape, jnp.float32), slopes)
    assert native_calls(exported.mlir_module()) == names * (kernel == "native")
    assert_close(exported.call(X, slopes), jax.jit(gradients(plain))(X, slopes))
