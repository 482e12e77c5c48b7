"""Makes a layer's variables on the device that was asked for."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from portakern.device._placement import Placement, placement


@contextlib.contextmanager
def initialising(layer: nnx.Module, device: Placement | None, rngs: Any) -> Iterator[Any]:
    """Yields the `rngs` to initialise `layer` with, and then commits its variables to `device`."""
    if device is None:
        yield rngs
        return
    sharding = placement(device)
    keys = _Keys(rngs, replicated(sharding))
    with default_to(sharding):
        yield keys
        for _, variable in nnx.iter_graph(layer):
            # Flax has already sharded a variable that has an annotation.
            if isinstance(variable, nnx.Variable) and not variable.has_metadata("out_sharding"):
                value = variable.get_value()
                variable.set_value(jax.device_put(value, fitted(sharding, value.ndim)))


def default_to(sharding: Sharding | None) -> Any:
    """A context in which arrays that are made from nothing start on a device of `sharding`."""
    if sharding is None:
        return contextlib.nullcontext()
    return jax.default_device(min(sharding.addressable_devices, key=operator.attrgetter("id")))


def home_of(layer: nnx.Module) -> Sharding | None:
    """Replicated over the devices that hold `layer`, or None if it is not committed to any."""
    leaf = next(iter(jax.tree.leaves(layer)), None)
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array):
        return None
    return replicated(leaf.sharding) if leaf.committed else None


def replicated(sharding: Sharding) -> Sharding:
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=PartitionSpec())
    return sharding


def fitted(sharding: Sharding, ndim: int) -> Sharding:
    """An array with fewer dimensions than the spec, such as a bias, is replicated."""
    too_long = isinstance(sharding, NamedSharding) and len(sharding.spec) > ndim
    return replicated(sharding) if too_long else sharding


class _Keys:
    """Stands in for `nnx.Rngs`: draws keys where the caller keeps them, then sends them over.

    An initialiser runs where its key is, so a key that is committed elsewhere would take the
    whole parameter there.
    """

    def __init__(self, rngs: Any, sharding: Sharding) -> None:
        self._rngs, self._sharding = rngs, sharding
        self._callers_default = jax.config.jax_default_device

    def params(self) -> jax.Array:
        return self._draw(self._rngs.params)

    @property
    def dropout(self) -> "_Keys":
        return self

    def fork(self) -> nnx.RngStream:
        """Flax's attention keeps `rngs.dropout.fork()`."""
        stream = self._rngs.dropout
        return nnx.RngStream(self._draw(stream), tag=stream.tag)

    def _draw(self, stream: Any) -> jax.Array:
        with jax.default_device(self._callers_default):
            key = stream()
        return jax.device_put(key, self._sharding)
