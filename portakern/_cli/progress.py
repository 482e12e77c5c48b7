"""Shows on stderr how far a load has come."""

import sys
import time
from collections.abc import Iterator
from typing import Any

_SECONDS_BETWEEN_LINES = 5


def track(items: list[Any], verb: str) -> Iterator[Any]:
    """A bar on a terminal, and otherwise a line now and then, and one at the end."""
    if sys.stderr.isatty():
        from rich import console, progress

        yield from progress.track(items, verb, console=console.Console(stderr=True), transient=True)
        return
    shown = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            print(f"{verb}: {done} of {len(items)} tensors", file=sys.stderr, flush=True)
            shown = time.monotonic()
        yield item
    print(f"{verb}: {len(items)} of {len(items)} tensors", file=sys.stderr, flush=True)
