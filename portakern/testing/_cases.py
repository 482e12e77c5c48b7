"""The conformance table: each op's cases, by the op's name."""

from collections.abc import Iterator, Mapping

from portakern._dispatch import registry
from portakern._trials import table
from portakern._trials.case import Case


class _Table(Mapping[str, list[Case]]):
    """It follows the registry, since any package may add an op."""

    def __getitem__(self, name: str) -> list[Case]:
        return table.cases(registry.ops()[name])

    def __iter__(self) -> Iterator[str]:
        return iter(registry.ops())

    def __len__(self) -> int:
        return len(registry.ops())


CASES = _Table()
