"""The embedding table."""

from typing import Any

import jax
from flax import nnx

from portakern._quant import QuantizedArray
from portakern.device._placement import Placement
from portakern.nnx import _arguments, _qwix
from portakern.nnx._functional import Numerics, attend, look_up, resharded, value_of
from portakern.nnx._placement import initialising


class Embed(nnx.Embed):
    """`flax.nnx.Embed`, which reads only the rows that it is asked for.

    The value of `embedding` may be the `QuantizedArray` of the transposed table, [features,
    num_embeddings], so that groups run along the features.

    >>> layer = pk.nnx.Embed(100, 32, rngs=nnx.Rngs(0))
    >>> layer.embedding.set_value(pk.quantize(layer.embedding[...].T, "int8"))
    >>> layer.attend(layer(jnp.array([3, 7]))).shape
    (2, 100)

    Args:
      num_embeddings: the number of rows.
      features: the size of each.
      rngs: as in Flax.
      input_format: as in `pk.matmul`, for `attend`. It is an attribute, and can be set later.
      compute_format: as in `pk.accelerate`. It is an attribute too.
      device: where the table is made; None is JAX's default.
      **options: Flax's other arguments. `promote_dtype` must keep its default.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        rngs: nnx.Rngs,
        input_format: str | None = None,
        compute_format: str | None = None,
        device: Placement | None = None,
        **options: Any,
    ) -> None:
        _arguments.check(options | {"input_format": input_format, "compute_format": compute_format})
        with initialising(self, device, rngs) as keys:
            super().__init__(num_embeddings, features, rngs=keys, **options)
        self.input_format, self.compute_format = input_format, compute_format

    def __call__(self, inputs: Any, out_sharding: Any = None) -> jax.Array:
        """The rows for these ids. A negative id counts from the end; one out of range gives NaN."""
        if _qwix.covers(self) and not isinstance(value_of(self.embedding), QuantizedArray):
            return super().__call__(inputs, out_sharding=out_sharding)
        return _qwix.unseen(look_up)(
            Numerics.of(self), value_of(self.embedding), value_of(inputs), out_sharding
        )

    def attend(self, query: Any, out_sharding: Any = None) -> jax.Array:
        """The product of `query` with every row: the logits of a tied output head."""
        if _qwix.covers(self):
            query = _qwix.rounded(self, self.embedding, query)
            with _qwix.in_floats(self, "embedding"):
                return super().attend(query, out_sharding=out_sharding)
        logits = attend(Numerics.of(self), value_of(self.embedding), value_of(query))
        return resharded(logits, out_sharding)
