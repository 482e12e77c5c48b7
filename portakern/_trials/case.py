"""One row of the conformance table."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch import Op

FLOATS = ("float32", "bfloat16", "float16")
# Room for the accumulator's own errors: sums in any order, and approximate exp, tanh and rsqrt.
_ACCUMULATOR_ROUNDINGS = 64


@dataclasses.dataclass(frozen=True)
class Draw:
    """What a maker gets. `made` holds the arguments that come before its own."""

    rng: np.random.Generator
    dtype: np.dtype
    made: dict[str, Any]


Maker = Callable[[Draw], Any]


def is_traced(value: Any) -> bool:
    kinds = np.ndarray | jax.Array | jax.ShapeDtypeStruct
    return any(isinstance(leaf, kinds) for leaf in jax.tree.leaves(value))


def normal(*shape: int, std: float = 1, mean: float = 0, dtype: str | None = None) -> Maker:
    return lambda draw: draw.rng.normal(mean, std, shape).astype(jnp.dtype(dtype or draw.dtype))


def uniform(low: float, high: float, *shape: int, dtype: str | None = None) -> Maker:
    return lambda draw: draw.rng.uniform(low, high, shape).astype(dtype or draw.dtype)


def edited(maker: Maker, index: Any, value: Any) -> Maker:
    """What `maker` makes, with `value` at `index`."""

    def make(draw: Draw) -> np.ndarray:
        array = maker(draw)
        array[index] = value
        return array

    return make


@dataclasses.dataclass(frozen=True)
class Case:
    """A call of an op, and how to find its right result.

    Attributes:
      op: the op's name.
      name: says what the case is for.
      function: takes the arguments by name, and `implementation`.
      oracle: takes the same arguments, with floats as float64. Like `jax.vjp` it returns the
        result and a pullback, which maps the first result's cotangent to gradients by name.
        With None, the portable form's results are the right ones.
      arguments: values, or makers of them. Arrays are traced, and the rest is static.
      wrt: the arguments whose gradients are checked.
      roundings: how often a kernel may round to a 16-bit dtype on the way to a result.
      condition: how much the maths magnifies the accumulator's errors.
      result_dtypes: the dtype of each result, where None is the case's own.
      dtype: the activations' dtype.
      padding: an index of the first result's padding, where the kernel gets a cotangent of NaN.
      shows: None for a row of the table. A small case, of sizes that most kernels take, lists the
        options that no kernel could ignore and pass. Each is a name, or "name=variant" where an
        option needs several cases. Of those that show the same, the first that is taken runs.
    """

    op: str
    name: str
    function: Callable[..., Any]
    oracle: Callable[..., tuple[Any, Callable[[np.ndarray], Mapping[str, Any]]]] | None
    arguments: Mapping[str, Any]
    wrt: tuple[str, ...] = ()
    roundings: int = 1
    condition: float = 1
    result_dtypes: tuple[str | None, ...] = (None,)
    dtype: str = "float32"
    padding: Any = None
    shows: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        return f"{self.op}_{self.name}_{self.dtype}"

    @property
    def tolerance(self) -> float:
        """The largest error allowed, as a share of the largest right value."""
        unit = float(jnp.finfo(self.dtype).eps) / 2
        accumulator = min(unit, float(np.finfo(np.float32).eps) / 2)
        return self.roundings * unit + _ACCUMULATOR_ROUNDINGS * self.condition * accumulator

    def in_dtypes(self, dtypes: Sequence[str] = FLOATS) -> list["Case"]:
        return [dataclasses.replace(self, dtype=dtype) for dtype in dtypes]

    def showing(self, *options: str) -> list["Case"]:
        """This as a small case, in each dtype."""
        return dataclasses.replace(self, name=f"small_{self.name}", shows=options).in_dtypes()

    def draw(self) -> Draw:
        """Makes the arguments, which are the same in every run."""
        draw = Draw(
            np.random.default_rng(zlib.crc32(repr(self).encode())), jnp.dtype(self.dtype), {}
        )
        for name, value in self.arguments.items():
            draw.made[name] = value(draw) if callable(value) else value
        return draw


def recurrence(
    op: Op, oracle: Callable[..., Any], name: str, arguments: Mapping[str, Any], through: int
) -> Case:
    """A case of an op that gives a result and a last state, whose oracle pulls back both.

    Gradients are taken through the result, or with `through=1` through the last state.
    """

    def function(**arguments: Any) -> Any:
        results = op(**arguments)
        return results[through], jax.lax.stop_gradient(results[1 - through])

    def right(**arguments: Any) -> Any:
        results, pullback = oracle(**arguments)
        zeros = [np.zeros(result.shape) for result in results]
        ordered = results[through], results[1 - through]
        return ordered, lambda given: pullback(*zeros[:through], given, *zeros[through + 1 :])

    wrt = tuple(name for name in (*op.arrays, "state") if name in arguments)
    dtypes = ("float32", None) if through else (None, "float32")
    return Case(op.name, name, function, right, arguments, wrt, 4, result_dtypes=dtypes)
