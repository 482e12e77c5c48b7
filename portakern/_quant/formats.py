"""The table of number formats for weights."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Format:
    """A code `c` in a group with scale `s` stands for `(c - zero_code) * s`.

    Attributes:
      extreme_levels: the levels that the quantizer tries for a group's largest weight. One beyond
        the format's range clips that weight, and gives the others finer steps.
    """

    name: str
    bits: int
    group_size: int
    extreme_levels: tuple[float, ...]

    @property
    def zero_code(self) -> int:
        return 1 << (self.bits - 1)


FORMATS = {
    row.name: row
    for row in (
        Format("int4", 4, 32, (-8.0, -7.0, -7.25, -7.5, -7.75, -8.25, -8.5, -8.75, 7.0)),
        Format("int8", 8, 32, (127.0,)),
    )
}


def lookup(name: Any, argument: str = "format") -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"{argument} must be one of {', '.join(FORMATS)}; got {name!r}.")
    return FORMATS[name]
