"""The static settings, such as block sizes, that a kernel offers for a call."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from portakern._dispatch.op import Call
from portakern._plugins import Kernel

Settings = Mapping[str, Any]


def offered(kernel: Kernel, call: Call) -> Sequence[Settings]:
    """What the kernel's `configure` gives for a call that it supports, best guess first."""
    if kernel.configure is None:
        return ({},)
    candidates = kernel.configure(call)
    whose = f"configure of the {call.op} kernel {kernel.name!r}"
    if not (
        isinstance(candidates, Sequence)
        and candidates
        and all(isinstance(settings, Mapping) for settings in candidates)
    ):
        raise ValueError(
            f"{whose} must return a non-empty sequence of mappings, got {candidates!r}."
        )
    for settings in candidates:
        if any(not isinstance(name, str) or name in kernel.options for name in settings):
            raise ValueError(
                f"{whose} must name its settings by strings other than its options, "
                f"got {settings!r}."
            )
        try:
            as_text(settings)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{whose} must give values that JSON can hold, got {settings!r}."
            ) from error
    return candidates


def as_text(settings: Settings) -> str:
    """The same for equal settings, whether or not they have been through a file."""
    return json.dumps(dict(settings), sort_keys=True, allow_nan=False)
