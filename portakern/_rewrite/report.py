"""What `pk.accelerate(fn).report(...)` returns."""

import collections
import dataclasses
import os


@dataclasses.dataclass(frozen=True)
class Finding:
    """One place in the program.

    Attributes:
      op: the op that it became, or that it resembles.
      source: `file:line` in the user's code.
      reason: what was found there, or why it was left.
    """

    op: str
    source: str
    reason: str

    def __str__(self) -> str:
        return f"{self.op} at {self.source}: {self.reason}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Findings in the program's order. It prints as a table, in which repeats are counted.

    Attributes:
      changed: one for each call of an op.
      left: one for each place that resembles an op but stays as it is.
    """

    changed: list[Finding] = dataclasses.field(default_factory=list)
    left: list[Finding] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        rows = [
            (verdict, f"{count} x {f.op}" if count > 1 else f.op, f.source, f.reason)
            for verdict, findings in (("changed", self.changed), ("left", self.left))
            for f, count in collections.Counter(findings).items()
        ]
        here = os.getcwd() + os.sep
        rows = [tuple(cell.replace(here, "") for cell in row) for row in rows]  # type: ignore[misc]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"{len(self.changed)} changed, {len(self.left)} left", *lines])
