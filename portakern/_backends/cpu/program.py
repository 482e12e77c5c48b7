"""Compiles JAX's elementwise primitives to the instructions of `kernels/cpu/program.cc`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
_COPIES = ("broadcast_in_dim", "copy", "copy_p", "name", "optimization_barrier", "reshape")
_OF_FLOATS = (
    *("ceil", "cos", "erf", "erfc", "exp", "exp2", "expm1", "floor", "log", "log1p", "logistic"),
    *("sin", "sqrt", "tanh"),
)
_SIGN = 1 << 31


class UnsupportedError(Exception):
    """Names a primitive or a dtype that has no instruction."""


@dataclasses.dataclass(frozen=True)
class Value:
    """An output of an instruction. Narrow numbers are held widened to 32 bits."""

    instruction: int
    output: int
    dtype: Any

    @property
    def kind(self) -> str:
        """The first letter of its instructions' names. True is all ones, and unsigned."""
        return "f" if self.dtype in _FLOATS else "i" if self.dtype.kind == "i" else "u"


@dataclasses.dataclass(frozen=True)
class _Instruction:
    name: str
    inputs: tuple[tuple[int, int], ...]
    numbers: tuple[int, ...]
    outputs: int


def lane_dtype(dtype: Any) -> Any:
    """The 32-bit dtype that holds it."""
    if dtype in _FLOATS:
        return jnp.dtype(jnp.float32)
    if getattr(dtype, "kind", None) not in ("b", "i", "u") or dtype.itemsize > 4:
        raise UnsupportedError(str(dtype))
    return jnp.dtype(jnp.uint32 if dtype.kind == "u" else jnp.int32)


class Program:
    """Instructions in the order that they were first asked for. Each stands once."""

    def __init__(self) -> None:
        self._numbers: dict[_Instruction, int] = {}

    def emit(
        self, name: str, dtype: Any, *inputs: Value, numbers: Sequence[int] = (), outputs: int = 1
    ) -> Value:
        sources = tuple((value.instruction, value.output) for value in inputs)
        instruction = _Instruction(name, sources, tuple(numbers), outputs)
        return Value(self._numbers.setdefault(instruction, len(self._numbers)), 0, jnp.dtype(dtype))

    def constant(self, value: Any, dtype: Any = None) -> Value:
        value = np.asarray(value, dtype)
        if value.shape:
            raise UnsupportedError("an array inside a nested function")
        lane = value.astype(lane_dtype(value.dtype))
        bits = -int(lane) if value.dtype == bool else int(lane.view(np.int32))
        return self.emit("constant", value.dtype, numbers=[bits])

    def text(self, result: Value) -> str:
        """Leaves out what neither the result nor a sum needs, and uses registers again."""
        every = [
            *self._numbers,
            _Instruction("result", ((result.instruction, result.output),), (), 0),
        ]
        last_uses: dict[tuple[int, int], int] = {}
        needed = []
        for number, each in reversed(list(enumerate(every))):
            if not each.outputs or any((number, i) in last_uses for i in range(each.outputs)):
                needed.append(number)
                last_uses = dict.fromkeys(each.inputs, number) | last_uses
        registers: dict[tuple[int, int], int] = {}
        words: list[Any] = []
        for number in reversed(needed):
            each, taken = every[number], set(registers.values())
            free = (r for r in range(len(taken) + each.outputs) if r not in taken)
            made = {(number, i): next(free) for i in range(each.outputs)}
            words += [each.name, *made.values(), *map(registers.get, each.inputs), *each.numbers]
            registers = {
                v: r for v, r in (registers | made).items() if last_uses.get(v, 0) > number
            }
        return " ".join(map(str, words))

    def apply(self, equation: Any, inputs: list[Value]) -> list[Value]:
        """A rule for `Function.inlined`."""
        name, types = equation.primitive.name, [each.aval for each in equation.outvars]
        if any(each.shape for each in types):
            raise UnsupportedError(f"{name} of arrays")
        if name in (*_COPIES, "stop_gradient"):
            return inputs
        if name == "threefry2x32":
            first = self.emit(name, jnp.uint32, *inputs, outputs=2)
            return [first, dataclasses.replace(first, output=1)]
        if len(types) != 1 or not inputs:
            raise UnsupportedError(name)
        lane_dtype(types[0].dtype)
        return [self._primitive(name, types[0].dtype, equation.params, *inputs)]

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        return self.emit("select", yes.dtype, condition, yes, no)

    def compare(self, name: str, x: Value, y: Value) -> Value:
        if name == "ne":
            return self._bitwise("xor", self.compare("eq", x, y), -1)
        if name in ("gt", "ge"):
            return self.compare("l" + name[1], y, x)
        kind = "u" if (name, x.kind) == ("eq", "i") else x.kind
        return self.emit(f"{kind}_{name}", bool, x, y)

    def arithmetic(self, name: str, x: Value, *others: Value) -> Value:
        kind = "u" if x.kind == "i" and name in ("add", "sub", "mul") else x.kind
        return self._narrowed(self.emit(f"{kind}_{name}", x.dtype, x, *others), x.dtype)

    def converted(self, x: Value, dtype: Any) -> Value:
        dtype = jnp.dtype(dtype)
        if x.dtype == dtype:
            return x
        if dtype == jnp.bool_:
            return self.compare("ne", x, self.constant(0, x.dtype))
        if x.dtype == bool:
            return self.select(x, self.constant(1, dtype), self.constant(0, dtype))
        if dtype in _FLOATS and x.kind != "f":
            x = self.emit(f"{x.kind}_to_float32", jnp.float32, x)
        elif dtype not in _FLOATS and x.kind == "f":
            if dtype == jnp.uint32:
                raise UnsupportedError("a conversion of floats to uint32")
            limits = (
                self.constant(n, np.int32) for n in (np.iinfo(dtype).min, np.iinfo(dtype).max)
            )
            x = self._clamped(self.emit("f_to_int32", jnp.int32, x), *limits)
        return self._narrowed(x, dtype)

    def _primitive(self, name: str, dtype: Any, params: Any, x: Value, *others: Value) -> Value:
        def number(value: float) -> Value:
            return self.constant(value, x.dtype)

        match name:
            case "add" | "sub" | "mul" | "div" | "rem" | "max" | "min" | "pow" | "add_any":
                operands = (self.converted(each, dtype) for each in (x, *others))
                return self.arithmetic(name.removesuffix("_any"), *operands)
            case _ if name in _OF_FLOATS:
                return self.arithmetic(name, x)
            case "eq" | "ne" | "lt" | "le" | "gt" | "ge":
                return self.compare(name, x, *others)
            case "and" | "or" | "xor":
                return self.emit(name, dtype, x, *others)
            case "not":
                return self._narrowed(self._bitwise("xor", x, -1), dtype)
            case "shift_left" | "shift_right_logical" | "shift_right_arithmetic":
                # The bits above a narrow number must be those that the shift would bring in.
                kind = "i" if name.endswith("arithmetic") else "u"
                x = self._narrowed(x, jnp.dtype(f"{kind}{dtype.itemsize}"))
                return self._narrowed(self.emit(name, dtype, x, *others), dtype)
            case "convert_element_type":
                return self.converted(x, dtype)
            case "bitcast_convert_type" if dtype.itemsize == x.dtype.itemsize == 4:
                return dataclasses.replace(x, dtype=dtype)
            case "reduce_precision" if narrow := _float_of(**params):
                return dataclasses.replace(self._narrowed(x, narrow), dtype=dtype)
            case "select_n" if x.dtype == bool and len(others) == 2:
                return self.select(x, others[1], others[0])
            case "select_n":
                chosen = others[0]
                for i, case in enumerate(others[1:], 1):
                    chosen = self.select(self.compare("ge", x, number(i)), case, chosen)
                return chosen
            case "clamp":
                return self._clamped(others[0], x, others[1])
            case "neg" if x.kind == "f":
                return self._bitwise("xor", x, _SIGN)
            case "neg":
                return self.arithmetic("sub", number(0), x)
            case "abs" if x.kind == "f":
                return self._bitwise("and", x, _SIGN - 1)
            case "abs":
                return self.arithmetic("max", x, self.arithmetic("sub", number(0), x))
            case "sign":
                x = self.select(self.compare("gt", x, number(0)), number(1), x)
                if x.kind == "u":
                    return x
                return self.select(self.compare("lt", x, number(0)), number(-1), x)
            case "is_finite":
                return self.compare("lt", self._bitwise("and", x, _SIGN - 1), number(np.inf))
            case "round":
                is_even = params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
                return self.arithmetic("round_even" if is_even else "round_away", x)
            case "rsqrt":
                return self.arithmetic("div", number(1), self.emit("f_sqrt", dtype, x))
            case "one_minus_square":
                sides = (self.arithmetic(each, number(1), x) for each in ("add", "sub"))
                return self.arithmetic("mul", *sides)
            case "square" | "integer_pow":
                return self._power(x, params.get("y", 2))
        raise UnsupportedError(name)

    def _power(self, x: Value, exponent: int) -> Value:
        one, times = self.constant(1, x.dtype), functools.partial(self.arithmetic, "mul")
        if exponent < 0:
            return self.arithmetic("div", one, self._power(x, -exponent))
        if exponent < 2:
            return x if exponent else one
        half = self._power(x, exponent // 2)
        return times(times(half, half), x) if exponent % 2 else times(half, half)

    def _clamped(self, x: Value, lowest: Value, highest: Value) -> Value:
        return self.arithmetic("min", self.arithmetic("max", x, lowest), highest)

    def _bitwise(self, name: str, x: Value, bits: int) -> Value:
        return self.emit(name, x.dtype, x, self.constant(bits % 2**32, np.uint32))

    def _narrowed(self, x: Value, dtype: Any) -> Value:
        """Rounds or wraps a lane to the dtype."""
        x = dataclasses.replace(x, dtype=jnp.dtype(dtype))
        if x.dtype.itemsize == 4 or x.dtype == bool:
            return x
        if x.kind == "f":
            return self.emit(f"f_to_{x.dtype}", dtype, x)
        if x.kind == "u":
            return self._bitwise("and", x, np.iinfo(dtype).max)
        spare = 32 - 8 * x.dtype.itemsize
        return self._bitwise("shift_right_arithmetic", self._bitwise("shift_left", x, spare), spare)


def _float_of(exponent_bits: int, mantissa_bits: int) -> Any:
    """float16 is not among them, since `reduce_precision` keeps no subnormal numbers."""
    return {(8, 23): jnp.float32, (8, 7): jnp.bfloat16}.get((exponent_bits, mantissa_bits))
