"""Each primitive that the CPU kernel runs in a mod, beside XLA's result, on awkward values."""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.helpers import compiled
from jax import lax

import portakern as pk
from portakern._backends.cpu import mods
from portakern._dispatch import dispatch
from portakern._ops.attention import ATTENTION
from portakern._ops.attention.mods.function import Function
from portakern._ops.attention.mods.mod import Mod, Read

SIZES = [0, 1e-3, 0.3, 0.5, 1, 1.5, 2.5, 3, 9.7, 85, 200.5, 70_000, 3e9, 1e30, np.inf]
FLOATS = np.array([*SIZES, *(-x for x in SIZES[1:]), np.nan])
INTEGERS = np.array([0, 1, 2, 3, 7, 8, 15, 31, 32, 127, 40_000, 2**31 - 1])
INTEGERS = np.concatenate([INTEGERS, ~INTEGERS])


def of_one(*functions):
    return {each.__name__: lambda x, y, each=each: each(x) for each in functions}


def of_two(*functions):
    return {each.__name__: each for each in functions}


def conversions(*dtypes):
    return {f"to {dtype}": lambda x, y, dtype=dtype: x.astype(dtype) for dtype in dtypes}


OF_ANY = {
    **of_two(lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge),
    **conversions("bool", "int8", "uint8", "int32", "float32", "bfloat16", "float16"),
    "where": lambda x, y: jnp.where(x > y, y, x),
}
OF_NUMBERS = {
    **OF_ANY,
    **of_two(lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min),
    **of_one(lax.neg, jnp.abs, lax.sign, lax.square),
    "cube": lambda x, y: x**3,
    "clamp": lambda x, y: lax.clamp(y, x, jnp.full_like(x, 3)),
    "select_n": lambda x, y: lax.select_n(jnp.int32(x > 0) + (y > 0), x, y, x + y),
}
OF_BITS = of_two(lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor) | of_one(lax.bitwise_not)
OF_INTEGERS = {
    **OF_NUMBERS,
    **OF_BITS,
    **of_two(lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic),
    **of_two(jnp.floor_divide, jnp.remainder),
}
OF_FLOATS = {
    **OF_NUMBERS,
    **of_one(lax.floor, lax.ceil, lax.round, jnp.rint, lax.is_finite, lax.sqrt, lax.rsqrt),
    "inverse square": lambda x, y: x**-2,
}
OF_FLOAT32 = {
    **OF_FLOATS,
    **of_one(lax.exp, lax.exp2, lax.expm1, lax.log, lax.log1p, lax.logistic, lax.tanh),
    **of_one(lax.sin, lax.cos, lax.erf, lax.erfc),
    "pow": lax.pow,
    "bits": lambda x, y: lax.bitcast_convert_type(x, jnp.int32),
    "reduce_precision": lambda x, y: lax.reduce_precision(x, 8, 7),
}


def in_halves(function, x, y, shift):
    """float32 holds half of an integer exactly."""
    result = function(x, y)
    if not jnp.issubdtype(result.dtype, jnp.floating):
        result = (result.astype(jnp.uint32) >> shift) & 0xFFFF
    return result.astype(jnp.float32)


def in_kernel(function, *operands):
    """With one key, whose value is 1, attention gives the factor that dropout gave its weight."""
    scalars = [jax.ShapeDtypeStruct((), each.dtype) for each in (np.float32(0), *operands)]
    traced = Function.of(lambda _, *elements: function(*elements), scalars)
    mod = Mod(operands, tuple(Read("element", i) for i in range(3)), traced, ())
    query, ones = jnp.zeros((1, operands[0].size, 2, 1)), jnp.ones((1, 1, 2, 1))
    arrays = {"query": query, "key": ones, "value": ones, "dropout_mod": mod}
    return dispatch(ATTENTION, "native", {"scale": 1.0}, **arrays)[0].transpose(0, 2, 1, 3)


@pytest.mark.parametrize(
    ("dtype", "values", "functions"),
    [
        ("bool", np.arange(2), OF_ANY | OF_BITS),
        *((dtype, INTEGERS, OF_INTEGERS) for dtype in ("int8", "uint16", "int32", "uint32")),
        ("float32", FLOATS, OF_FLOAT32),
        ("bfloat16", FLOATS, OF_FLOATS),
        pytest.param("float16", FLOATS, OF_FLOATS, marks=pytest.mark.thorough),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_kernel_computes_what_xla_does(dtype, values, functions):
    with np.errstate(over="ignore"):
        x, y = (
            a.reshape(1, 1, -1, 1).astype(jnp.dtype(dtype)) for a in np.meshgrid(values, values)
        )
    operands = x, y, np.uint32([0, 16]).reshape(1, 2, 1, 1)
    halved = {name: functools.partial(in_halves, each) for name, each in functions.items()}

    def both(*operands):
        return {n: (in_kernel(f, *operands), f(*operands)) for n, f in halved.items()}

    # XLA may keep a 16-bit float wide between two steps, where the kernel rounds as the code says.
    tolerance = 2 * float(jnp.finfo(dtype).eps) if dtype.endswith("float16") else 0
    tolerance = 4e-6 if dtype == "float32" else tolerance
    for name, (got, expected) in compiled(both, *operands)(*operands).items():
        expected = np.broadcast_to(expected, got.shape)
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=1e-37, err_msg=name)


@pytest.mark.parametrize(
    "text",
    [
        "no_such_instruction 0 result 0",
        "input 0 0",
        "input 0 0 result 1",
        "input 0 7 result 0",
        "element 0 1 result 0",
        "input 5000 0 result 5000",
        "input 0 0 add_to_element 0 0 result 0",
    ],
)
def test_a_malformed_program_is_refused(text, monkeypatch):
    monkeypatch.setattr(mods, "programs", lambda *_: {"score_mod": text})
    x, bias = np.ones((1, 3, 1, 4), np.float32), np.ones((3, 3), np.float32)
    # A scale of its own, so that JAX has no program for this call yet.
    attend = functools.partial(pk.dot_product_attention, scale=1 / zlib.crc32(text.encode()))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"malformed|only a grad"):
        jax.block_until_ready(attend(x, x, x, bias, implementation="native"))
