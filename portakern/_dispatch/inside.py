"""Tells the portable form of a composite op where it is being lowered for."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

from portakern._dispatch.op import Site

# None where an op's parts must stay plain JAX, as they do when its definition is differentiated.
site = contextvars.ContextVar[Site | None]("site", default=None)
# While a kernel's backward runs, each array argument with True for the arrays that need a gradient.
wanted = contextvars.ContextVar[Mapping[str, Any]]("wanted")
# `explain` also lists the parts that a platform's kernels decline, with the reasons.
explaining = contextvars.ContextVar("explaining", default=False)


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
