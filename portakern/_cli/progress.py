"""Shows on stderr how far a job has come."""

import operator
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

_SECONDS_BETWEEN_LINES = 5


def track(
    items: Iterable[Any], verb: str, *, unit: str = "tensors", total: int | None = None
) -> Iterator[Any]:
    """A bar on a terminal, and otherwise a line now and then, and one at the end."""
    total = total or operator.length_hint(items) or None
    if sys.stderr.isatty():
        from rich import console, progress

        # What is printed meanwhile goes above the bar, unless it is bound for a file.
        terminal = console.Console(stderr=True, soft_wrap=True)
        is_shared = sys.stdout.isatty()
        with progress.Progress(console=terminal, transient=True, redirect_stdout=is_shared) as bar:
            yield from bar.track(items, total, description=verb)
        return

    def show(done: int) -> None:
        print(f"{verb}: {done}{f' of {total}' * bool(total)} {unit}", file=sys.stderr, flush=True)

    done, shown = 0, time.monotonic()
    for item in items:
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            show(done)
            shown = time.monotonic()
        yield item
        done += 1
    show(done)
