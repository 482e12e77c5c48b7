"""What `accelerate` and `quantize` return."""

import dataclasses


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Layers by their paths, such as "blocks.0.mlp.up". It prints as a table.

    Attributes:
      changed: what was done to each layer that changed.
      left: why each other layer did not.
    """

    changed: dict[str, str] = dataclasses.field(default_factory=dict)
    left: dict[str, str] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        width = max(len(path or "(model)") for path in ("", *self.changed, *self.left))
        lines = [f"{len(self.changed)} changed, {len(self.left)} left"]
        for verdict, notes in (("changed", self.changed), ("left", self.left)):
            lines += [f"{verdict:7}  {p or '(model)':{width}}  {note}" for p, note in notes.items()]
        return "\n".join(lines)
