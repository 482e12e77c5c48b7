"""What a server offers, which is fixed when it starts."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from portakern._checkpoints.tokenizer import Tokenizer
from portakern._server.errors import ApiError
from portakern._server.metrics import Metrics
from portakern._server.worker import Worker
from portakern.models import Engine


@dataclasses.dataclass(frozen=True)
class Served:
    """A text encoder has no `engine`. `adapters` have been added to the engine by these names."""

    name: str
    model: Any
    tokenizer: Tokenizer
    engine: Engine | None
    adapters: Sequence[str] = ()
    stop_tokens: Sequence[int] | None = None
    metrics: Metrics = dataclasses.field(default_factory=Metrics)

    @functools.cached_property
    def worker(self) -> Worker:
        if self.engine is None:
            raise ApiError(
                f"{self.name} does not generate text. It serves /v1/embeddings.", "model"
            )
        return Worker(self.engine, self.metrics)

    @functools.cached_property
    def sampling_defaults(self) -> dict[str, float]:
        return self.engine.sampling_defaults if self.engine else {}

    def adapter_for(self, name: str | None) -> str | None:
        """A request's `model` only chooses among these. It is never opened."""
        if name not in (None, self.name, *self.adapters):
            known = ", ".join([self.name, *self.adapters])
            raise ApiError(
                f"There is no model {name!r:.200}. This server has {known}.", "model", 404
            )
        return name if name in self.adapters else None
