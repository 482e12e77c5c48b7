"""Cases for `linear_scan` and `selective_scan`."""

import dataclasses
from typing import Any

import numpy as np

from portakern._ops.scans import LINEAR_SCAN, SELECTIVE_SCAN, oracle
from portakern._trials.case import Case, edited, normal, recurrence, uniform


def _linear(name: str, shape: tuple[int, ...], through: int = 0, **changes: Any) -> Case:
    arguments = {"decay": uniform(0.7, 1, *shape), "x": normal(*shape)} | changes
    if arguments.get("state") is True:
        arguments["state"] = normal(shape[0], *shape[2:], dtype="float32")
    return recurrence(LINEAR_SCAN, oracle.linear_scan, name, arguments, through)


def _rows(batch: int, tokens: int, channels: int, size: int) -> dict[str, Any]:
    return {
        "x": normal(batch, tokens, channels),
        "step": uniform(0, 0.3, batch, tokens, channels),
        "b": normal(batch, tokens, size),
        "c": normal(batch, tokens, size),
    }


def _selective(name: str, sizes: tuple[int, ...], through: int = 0, **changes: Any) -> Case:
    arguments = _rows(*sizes) | {"a": uniform(-4, 0, *sizes[2:], dtype="float32")} | changes
    if arguments.get("state") is True:
        arguments["state"] = normal(sizes[0], *sizes[2:], dtype="float32")
    return recurrence(SELECTIVE_SCAN, oracle.selective_scan, name, arguments, through)


def _padded(name: str, sizes: tuple[int, ...], lengths: list[int]) -> Case:
    padding = np.arange(sizes[1]) >= np.array(lengths)[:, None]
    spoilt: dict[str, Any] = {n: edited(m, padding, np.nan) for n, m in _rows(*sizes).items()}
    made = _selective(name, sizes, state=True, lengths=np.array(lengths, np.int32), **spoilt)
    return dataclasses.replace(made, padding=padding)


_ODD, _SMALL = (3, 71, 37), (2, 80, 128)
_ODD_STATES, _SMALL_STATES = (2, 71, 149, 19), (2, 80, 128, 16)
CASES = [
    *_linear("odd_sizes", _ODD, state=True).in_dtypes(),
    _linear("reversed", (2, 19, 3, 5), state=True, reverse=True),
    _linear("through_the_state", (2, 9, 21), 1, state=True),
    _linear("reversed_through_the_state", (2, 9, 21), 1, reverse=True),
    _linear("no_channels_axis", (21, 33), state=True),
    _linear("one_token", (2, 1, 17), state=True),
    _linear("no_tokens", (2, 0, 5), 1, state=True),
    _linear("many_strips", (1, 5, 2100)),
    _linear("many_chunks", (1, 4200, 2), state=True),
    _linear("a_decay_for_each_channel", _ODD, decay=uniform(0, 1, _ODD[2])),
    _linear("resets_and_signs", _ODD, decay=edited(uniform(-1, 1, *_ODD), np.s_[:, ::9], 0)),
    *_linear("wide_decay", _ODD, decay=uniform(0.99, 1, *_ODD, dtype="float32")).in_dtypes(
        ["bfloat16"]
    ),
    *_linear("prompt", _SMALL).showing(),
    *_linear("state", _SMALL, state=True).showing("state"),
    *_linear("reverse", _SMALL, reverse=True).showing("reverse"),
    *_selective("odd_sizes", _ODD_STATES, state=True).in_dtypes(),
    _selective(
        "through_the_state", (2, 32, 9, 4), 1, state=True, lengths=np.array([32, 17], np.int32)
    ),
    _padded("nan_past_the_lengths", (5, 40, 11, 3), [0, 32, 7, 99, -3]),
    _padded("one_token_with_idle_sequences", (3, 1, 70, 16), [1, 0, 1]),
    _selective("no_tokens", (2, 0, 5, 4), 1, state=True),
    _selective("one_channel_and_one_value", (1, 2, 1, 1)),
    _selective("a_large_state", (1, 35, 24, 128)),
    _selective("several_strips_for_each_task", (33, 3, 130, 2)),
    _selective("growing", (1, 20, 8, 4), a=uniform(0, 1, 8, 4)),
    _selective(
        "small_steps_after_huge_ones",
        (1, 70, 8, 4),
        state=True,
        a=uniform(-16, -1, 8, 4),
        step=edited(uniform(0, 1e-3, 1, 70, 8), np.s_[0, 3::28], 200),
    ),
    *_selective("prompt", _SMALL_STATES).showing(),
    *_selective("step", (2, 1, *_SMALL_STATES[2:])).showing(),
    *_selective("state", _SMALL_STATES, state=True).showing("state"),
    *_selective("lengths", _SMALL_STATES, lengths=np.array([70, 9], np.int32)).showing("lengths"),
]
