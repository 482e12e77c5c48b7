"""The native CPU backend."""

from portakern._plugins import Backend


def load() -> Backend:
    return Backend("cpu")
