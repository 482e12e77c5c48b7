"""Cases for `gated_delta_rule`."""

import dataclasses
from typing import Any

import numpy as np

from portakern._ops.delta_rule import DELTA_RULE, oracle
from portakern._trials.case import Case, Draw, Maker, edited, normal, recurrence, uniform


def _unit(*shape: int, mean: float = 0) -> Maker:
    def make(draw: Draw) -> np.ndarray:
        rows = draw.rng.normal(mean, 1, shape)
        return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(draw.dtype)

    return make


def _arguments(
    batch: int, tokens: int, key_heads: int, heads: int, key_size: int, value_size: int
) -> dict[str, Any]:
    return {
        "query": normal(batch, tokens, key_heads, key_size),
        "key": _unit(batch, tokens, key_heads, key_size),
        "value": normal(batch, tokens, heads, value_size),
        "log_decay": uniform(-0.2, 0, batch, tokens, heads),
        "beta": uniform(0, 1, batch, tokens, heads),
    }


def case(name: str, sizes: tuple[int, ...], through: int = 0, **changes: Any) -> Case:
    arguments = _arguments(*sizes) | changes
    if arguments.get("state") is True:
        arguments["state"] = normal(sizes[0], *sizes[3:], dtype="float32")
    return recurrence(DELTA_RULE, oracle.gated_delta_rule, name, arguments, through)


def _padded(name: str, sizes: tuple[int, ...], lengths: list[int]) -> Case:
    padding = np.arange(sizes[1]) >= np.array(lengths)[:, None]
    spoilt: dict[str, Any] = {
        name: edited(maker, padding, np.nan) for name, maker in _arguments(*sizes).items()
    }
    made = case(name, sizes, state=True, lengths=np.array(lengths, np.int32), **spoilt)
    return dataclasses.replace(made, padding=padding)


_ODD, _SMALL, _GATES = (2, 71, 2, 6, 19, 37), (2, 80, 2, 4, 64, 64), (1, 70, 2)
CASES = [
    *case("odd_sizes", _ODD, state=True).in_dtypes(),
    case("through_the_state", _ODD, 1, state=True, lengths=np.array([71, 33], np.int32)),
    _padded("nan_past_the_lengths", (5, 40, 1, 2, 8, 5), [0, 32, 7, 99, -3]),
    _padded("one_token_with_idle_sequences", (3, 1, 2, 4, 16, 33), [1, 0, 1]),
    case("one_token_through_the_state", (2, 1, 1, 3, 5, 4), 1, state=True),
    case("two_tokens_and_a_scale", (1, 2, 3, 3, 1, 1), scale=-1.5),
    case("no_tokens", (2, 0, 1, 2, 4, 3), 1, state=True),
    case("a_models_heads", (1, 66, 1, 2, 128, 128)),
    # Every token overwrites the last, so the chunk's system is as far from diagonal as can be.
    case(
        "repeated_keys",
        (1, 70, 2, 2, 16, 8),
        key=_unit(1, 70, 2, 16, mean=30),
        log_decay=uniform(0, 0, *_GATES),
        beta=uniform(0.9, 1, *_GATES),
    ),
    case("beta_up_to_two", (1, 70, 2, 2, 16, 8), beta=uniform(0, 2, *_GATES)),
    case(
        "small_decays_after_huge_ones",
        (1, 70, 2, 2, 16, 8),
        state=True,
        log_decay=edited(uniform(-0.1, 0, *_GATES), np.s_[0, 3:60:28], [-np.inf, -3e4]),
    ),
    *case(
        "wide_gates",
        (1, 70, 2, 2, 16, 8),
        log_decay=uniform(-3, 0, *_GATES, dtype="float32"),
    ).in_dtypes(["bfloat16"]),
    *case("prompt", _SMALL).showing(),
    *case("step", (2, 1, *_SMALL[2:])).showing(),
    *case("state", _SMALL, state=True).showing("state"),
    *case("lengths", _SMALL, lengths=np.array([70, 9], np.int32)).showing("lengths"),
    *case("scale", _SMALL, scale=1.0).showing("scale"),
]
