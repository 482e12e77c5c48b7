"""Dense layers."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from portakern.device._placement import Placement
from portakern.nnx import _arguments, _qwix
from portakern.nnx._functional import Numerics, project, resharded, value_of
from portakern.nnx._placement import initialising


def _as_flax(layer: Any, call: Any, inputs: Any, out_sharding: Any) -> jax.Array:
    inputs = _qwix.rounded(layer, layer.kernel, inputs)
    with _qwix.in_floats(layer, "kernel"):
        return call(inputs, out_sharding=out_sharding)


def shared_by_linears(name: str, check: Callable[[str | None], None]) -> property:
    """An attribute that sets that of a layer's own linear layers."""

    def linears(layer: nnx.Module) -> list[nnx.Module]:
        nodes = (node for _, node in nnx.iter_graph(layer))
        return [node for node in nodes if isinstance(node, Linear | LinearGeneral)]

    def read(layer: nnx.Module) -> str | None:
        values = {getattr(each, name) for each in linears(layer)}
        return values.pop() if len(values) == 1 else None

    def write(layer: nnx.Module, value: str | None) -> None:
        check(value)
        for each in linears(layer):
            setattr(each, name, value)

    return property(read, write, doc="The format that all its linear layers share, or None.")


class Linear(nnx.Linear):
    """`flax.nnx.Linear` on `pk.matmul`. The value of `kernel` may be a `QuantizedArray`.

    >>> layer = pk.nnx.Linear(64, 8, rngs=nnx.Rngs(0), device="cpu")
    >>> layer.kernel.set_value(pk.quantize(layer.kernel[...], "int4"))
    >>> layer(jnp.ones((2, 64))).shape
    (2, 8)

    Args:
      in_features: the size of the input's last axis.
      out_features: the size of the result's last axis.
      rngs: as in Flax.
      input_format: as in `pk.matmul`. It is an attribute, and can be set later.
      compute_format: as in `pk.accelerate`. It is an attribute too.
      device: where the parameters are made; None is JAX's default.
      **options: Flax's other arguments. `dot_general` and `promote_dtype` must keep their defaults.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        rngs: nnx.Rngs,
        input_format: str | None = None,
        compute_format: str | None = None,
        device: Placement | None = None,
        **options: Any,
    ) -> None:
        _arguments.check(options | {"input_format": input_format, "compute_format": compute_format})
        with initialising(self, device, rngs) as keys:
            super().__init__(in_features, out_features, rngs=keys, **options)
        self.input_format, self.compute_format = input_format, compute_format

    def __call__(self, inputs: Any, out_sharding: Any = None) -> jax.Array:
        if _qwix.covers(self):
            return _as_flax(self, super().__call__, inputs, out_sharding)
        operands = map(value_of, (inputs, self.kernel, self.bias))
        return resharded(project(Numerics.of(self), *operands), out_sharding)


class LinearGeneral(nnx.LinearGeneral):
    """What a Flax layer over its input's last axes becomes. A quantized kernel is 2-D."""

    def __call__(self, inputs: Any, out_sharding: Any = None) -> jax.Array:
        if _qwix.covers(self):
            return _as_flax(self, super().__call__, inputs, out_sharding)
        operands = map(value_of, (inputs, self.kernel, self.bias))
        y = project(Numerics.of(self), *operands, self.in_features, self.out_features)
        return resharded(y, out_sharding)


class LoRALinear(nnx.LoRALinear, Linear):
    """What Flax's layer becomes: its call to `super()` now reaches our `Linear`."""
