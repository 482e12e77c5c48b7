"""Makes Ctrl-C wait for the end of a block."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

# Those whose handlers commonly raise.
_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)
]


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Python's handlers run only on the main thread, between any two of its statements."""
    is_main = threading.current_thread() is threading.main_thread()
    usual: dict[int, Any] = {
        n: h for n in _SIGNALS if is_main and callable(h := signal.getsignal(n))
    }
    came: dict[int, FrameType | None] = {}
    is_holding = True

    def hold(number: int, frame: FrameType | None) -> None:
        if is_holding:
            came[number] = frame
        else:  # Another signal kept this handler from being taken away.
            usual[number](number, frame)

    try:
        for number in usual:
            signal.signal(number, hold)
        yield
    finally:
        try:
            for number, handler in usual.items():
                signal.signal(number, handler)
        finally:
            is_holding = False
        for number, frame in came.items():
            usual[number](number, frame)
