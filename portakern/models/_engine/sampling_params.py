"""A request's sampling parameters, and their checks."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from portakern._ops import arguments as check

MOST_TOP = 20  # log probabilities for each token
_LARGEST = 1e20  # of a penalty or a bias, so that a logit stays finite


@dataclasses.dataclass(frozen=True)
class SamplingParams:
    """A number that changes nothing stands in place of each None."""

    temperature: float = 0
    top_k: float = np.inf
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    key: tuple[int, ...] = (0, 0)
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    top: int = 0

    @classmethod
    def checked(
        cls,
        temperature: Any,
        top_k: Any,
        top_p: Any,
        min_p: Any,
        repetition_penalty: Any,
        key: Any,
    ) -> Self:
        temperature = check.as_number("temperature", temperature, minimum=0)
        if top_k is not None and not (check.is_integer(top_k) and top_k >= 1):
            raise ValueError(f"top_k must be a positive integer or None, got {top_k!r}.")
        if top_p is not None and check.as_number("top_p", top_p, minimum=0, strict=True) > 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p!r}.")
        if min_p is not None and check.as_number("min_p", min_p, minimum=0) > 1:
            raise ValueError(f"min_p must be from 0 to 1, got {min_p!r}.")
        penalty = 1 if repetition_penalty is None else repetition_penalty
        penalty = check.as_number("repetition_penalty", penalty, minimum=0, strict=True)
        penalty = float(np.clip(penalty, 1 / _LARGEST, _LARGEST))
        if temperature == 0:
            return cls(repetition_penalty=penalty)
        if (words := _words(key)) is None:
            raise ValueError(
                f"Sampling at temperature {temperature:g} needs key, one random key such as "
                f"jax.random.key(0); got {key!r}."
            )
        least = float(np.finfo(np.float32).tiny)
        filters = min(top_k, 2**31) if top_k else np.inf, top_p or 1, min_p or 0
        return cls(float(np.clip(temperature, least, 1 / least)), *filters, penalty, words)

    def adjusted(self, presence: Any, frequency: Any, bias: Any, top: Any, vocabulary: int) -> Self:
        if not check.is_integer(top) or not 0 <= top <= MOST_TOP:
            raise ValueError(f"top_log_probabilities must be from 0 to {MOST_TOP}, got {top!r}.")
        if not isinstance(bias, Mapping | None):
            raise ValueError(f"logit_bias must map tokens to numbers, got {bias!r:.100}.")
        for token in bias or ():
            if not check.is_integer(token) or not 0 <= token < vocabulary:
                raise ValueError(
                    f"logit_bias must name tokens from 0 to {vocabulary - 1}; got {token!r:.100}."
                )
        return dataclasses.replace(
            self,
            presence_penalty=_bounded("presence_penalty", presence),
            frequency_penalty=_bounded("frequency_penalty", frequency),
            logit_bias={
                int(token): -np.inf if x == -np.inf else _bounded(f"logit_bias[{token}]", x)
                for token, x in (bias or {}).items()
            },
            top=int(top),
        )

    @property
    def numbers(self) -> tuple[float, ...]:
        """Those that the sampler reads on the device."""
        filters = self.top_k, self.top_p, self.min_p
        return self.temperature, *filters, self.repetition_penalty, self.top


def _bounded(name: str, number: Any) -> float:
    return float(np.clip(check.as_number(name, number), -_LARGEST, _LARGEST))


def _words(key: Any) -> tuple[int, ...] | None:
    if not isinstance(key, jax.Array | np.ndarray):
        return None
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    is_one = key.ndim == 1 and key.dtype == jnp.uint32 and len(key) >= 2
    return tuple(np.asarray(key)[-2:].tolist()) if is_one else None
