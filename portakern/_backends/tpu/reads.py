"""What a mod reads, by the way in which it must reach a kernel."""

import enum
from collections.abc import Mapping
from typing import Any

from portakern._backends.blockwise import mods
from portakern.extend import Mod

STATES_PER_WORD = 16  # In scalar memory, two bits say how much of a block a mask shows.


class Varies(enum.Enum):
    """What a value that a mod reads depends on, besides the sequence and the head."""

    ROW = enum.auto()  # the query, or nothing
    COLUMN = enum.auto()
    PAIR = enum.auto()
    DIAGONAL = enum.auto()


def reads_of(mod: Mod) -> list[tuple[Varies, Any]]:
    """The kind of each read, and its operand."""

    def kind(read: Any) -> Varies:
        _, _, queries, keys, *_ = mod.operands[read.operand].shape
        if read.kind == "diagonal":
            return Varies.DIAGONAL
        return Varies.ROW if keys == 1 else Varies.COLUMN if queries == 1 else Varies.PAIR

    return [(kind(read), mod.operands[read.operand]) for read in mod.reads]


def kinds_in(given: Mapping[str, Mod]) -> list[Varies]:
    return [kind for mod in given.values() for kind, _ in reads_of(mod)]


def objection(given: Mapping[str, Mod]) -> str | None:
    for name, mod in given.items():
        if any(read.kind == "take" for read in mod.reads):
            return (
                f"its {name} cannot index an array by a value that depends on the score, or on "
                "both the query and the key other than through their distance"
            )
    return mods.objection(given)
