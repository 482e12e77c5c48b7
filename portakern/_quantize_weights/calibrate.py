"""Quantizes each matrix from the inputs that it meets, in the order in which a function does.

All the batches advance together, as far as the next product with a matrix that is not done. Its
inputs then come from layers that are already quantized, and only they are held in memory.
"""

import collections
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._precompile.loading import progress_bar
from portakern._quant import gptq
from portakern._quantize_weights.pending import Pending
from portakern._quantize_weights.steps import Meeting, Stepper, Steps, track_pending
from portakern._quantize_weights.survey import survey
from portakern._quantize_weights.trees import Flat, Program
from portakern._rewrite.quantized.run import track

_MOST_ROWS = 1 << 15  # of a matrix, whose H then takes 4 GiB
_MOST_SUMMED_BYTES = 1 << 30  # for the H of all the matrices that are met more than once

Progress = Callable[[list[Any]], Iterable[Any]]


def with_bar(items: Sequence[Any]) -> Iterator[Any]:
    with progress_bar("Calibrating", len(items)) as advance:
        for item in items:
            yield item
            advance()


def calibrate(
    fn: Callable[..., Any],
    weights: Any,
    batches: Sequence[tuple[Any, ...]],
    progress: Progress = with_bar,
) -> None:
    """Settles every `Pending` in the tree, from the calls `fn(weights, *batch)`."""
    calibration = _Calibration(Program(fn, Flat(weights)), list(map(Flat, batches)))
    settled = calibration.settle_all()
    for _ in progress([n for weight in calibration.multiplied for n in range(weight.count)]):
        next(settled)
    if missed := list(calibration.missed):
        names = ", ".join(missed[:4]) + (f" and {len(missed) - 4} more" if missed[4:] else "")
        warnings.warn(
            f"Some matrices of {names} were rounded to the nearest, with no calibration. Either no "
            "input reached them, as with an expert that no token chose, or they are used inside "
            f"shard_map, or they have over {_MOST_ROWS:,} rows.",
            stacklevel=3,
        )


class _Calibration:
    """The runs of a function on all the batches.

    Attributes:
      multiplied: the weights that meet a product. The others are rounded at once.
      missed: the names of those with a matrix that met no input.
    """

    def __init__(self, program: Program, batches: list[Flat]) -> None:
        self.missed: dict[str, None] = {}
        self._last: tuple[list[tuple[jax.Array, int]], Any, Any] = ([], None, None)
        arrays, graphs = program.weights.arrays, list(map(program.graph, batches))
        multiplied, reused = dict[Any, Any](), dict[Any, Any]()
        for graph in dict.fromkeys(graphs):
            wanted = [isinstance(x, Pending) for x in arrays]
            wanted += [False] * (len(graph.arguments) - len(arrays))
            for weight, uses in zip(arrays, survey(graph, wanted), strict=False):
                if uses and uses.is_multiplied:
                    multiplied[weight] = None
                    reused.update({weight: None} if uses.is_reused else {})
        self.multiplied: list[Pending] = list(multiplied)
        for weight in (x for x in arrays if isinstance(x, Pending) and x not in multiplied):
            weight.result()
        # These stay floats, and sum their inputs until the end. Any others go by their first use.
        self._summed: dict[Pending, dict[int, gptq.Inputs]] = {}
        room = _MOST_SUMMED_BYTES
        for weight in reused:
            if (size := 4 * weight.count * weight.rows**2) <= room:
                self._summed[weight], room = collections.defaultdict(gptq.Inputs), room - size
        tracked = [track_pending(x) if isinstance(x, Pending) else track(x) for x in arrays]
        stepper = Stepper()
        self._runs = [
            stepper.run(graph, [*tracked, *map(track, batch.arrays)])
            for graph, batch in zip(graphs, batches, strict=True)
        ]

    def settle_all(self) -> Iterator[None]:
        """Yields after each matrix, so that nothing past the last one is computed."""
        waiting: dict[Steps, Meeting] = {}
        ready = self._runs
        while ready or waiting:
            for run in ready:
                waiting.pop(run, None)
                if meeting := self._advance(run):
                    waiting[run] = meeting
            if waiting:
                first = next(iter(waiting.values()))
                meetings = [m for m in waiting.values() if m.weight is first.weight]
                for number in first.waits_for:
                    self._settle(first.weight, number, self._feedback(meetings, number))
                    yield
                del first, meetings, meeting
            ready = [run for run, meeting in waiting.items() if not meeting.waits_for]
        for weight in self.multiplied:
            for number in (n for n in range(weight.count) if not weight.is_done(n)):
                inputs = self._summed.get(weight, {}).pop(number, gptq.Inputs())
                self._settle(weight, number, _feedback_of(weight, inputs))
                yield

    def _advance(self, run: Steps) -> Meeting | None:
        """Runs a batch until it has to wait, or ends."""
        for meeting in run:
            if meeting.weight in self._summed:
                for number in meeting.waits_for:
                    self._summed[meeting.weight][number].add(*meeting.rows(number))
            elif meeting.waits_for:
                return meeting
        return None

    def _feedback(self, meetings: list[Meeting], number: int) -> gptq.Feedback | None:
        weight = meetings[0].weight
        if weight.rows > _MOST_ROWS:
            return None
        rows = [meeting.rows(number) for meeting in meetings]
        # Queries, keys and values have the same input, and comparing is far cheaper than summing.
        if self._last[1] != weight.recipe.rotation or not _are_equal(self._last[0], rows):
            self._last, inputs = ([], None, None), gptq.Inputs()
            for part in rows:
                inputs.add(*part)
            self._last = rows, weight.recipe.rotation, _feedback_of(weight, inputs)
        return self._last[2]

    def _settle(self, weight: Pending, number: int, feedback: gptq.Feedback | None) -> None:
        if feedback is None:
            self.missed[weight.name] = None
        weight.settle(number, feedback)


def _feedback_of(weight: Pending, inputs: gptq.Inputs) -> gptq.Feedback | None:
    if not inputs.are_finite:
        raise ValueError(
            f"calibration gives {weight.name} an input that holds NaN or infinity. Check that the "
            "function's results on each batch are finite."
        )
    return inputs.feedback(weight.recipe.rotation)


def _are_equal(these: list[tuple[jax.Array, int]], those: list[tuple[jax.Array, int]]) -> bool:
    return len(these) == len(those) and all(
        (a.shape, m) == (b.shape, n) and jnp.array_equal(a, b)
        for (a, m), (b, n) in zip(these, those, strict=True)
    )
