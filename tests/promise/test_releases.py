"""A program that was written against a release works later, or the changelog says what to do."""

import json
import re
from pathlib import Path

import pytest
from device.support import run_python

FOLDER = Path(__file__).parent
REQUIRED = "<required>"


def breaks(released, current):
    """Each fault, after the names that a notice of it must hold."""
    for name, before in released.items():
        if name not in current:
            yield [name], f"{name} is gone"
        elif before is not None:
            for parameters, fault in changes(before, current[name] or []):
                yield [name, *parameters], f"{name}: {fault}"


def changes(before, after):
    def positional(rows):
        return [name for name, kind, _ in rows if kind.startswith("POSITIONAL")]

    if positional(after)[: len(positional(before))] != positional(before):
        yield [], f"the positional parameters were {positional(before)}"
    current = {name: (kind, default) for name, kind, default in after}
    for name, kind, default in before:
        if name not in current:
            yield [name], f"{name} is gone"
        elif current[name][0] not in (kind, kind if "VAR" in kind else "POSITIONAL_OR_KEYWORD"):
            yield [name], f"{name} was {kind}"
        elif default not in (REQUIRED, current[name][1]):
            yield [name], f"{name} had the default {default}"
    for name in current.keys() - {name for name, *_ in before}:
        if current[name][1] == REQUIRED and "VAR" not in current[name][0]:
            yield [name], f"{name} is new and required"


def notices(changelog, commit):
    """The items under "Upgrading", in the sections above the one that names the commit."""
    assert commit in changelog, f"CHANGELOG.md must say which version {commit} is."
    later, _, _ = changelog[: changelog.rindex(commit)].rpartition("\n## ")
    lists = re.findall(r"^### Upgrading\n(.*?)(?=^##|\Z)", later, re.M | re.S)
    return [item for each in lists for item in each.split("\n- ")]


def unlisted(released, current, items):
    """The faults that no one item names, in backquotes."""
    quoted = [" ".join(re.findall(r"`([^`]+)`", item)) for item in items]

    def names_all(code, names):
        return all(re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", code) for name in names)

    faults = breaks(released, current)
    return [fault for names, fault in faults if not any(names_all(c, names) for c in quoted)]


def test_no_released_name_parameter_or_flag_is_lost_or_changed_without_notice():
    current = json.loads(run_python(str(FOLDER / "interface.py")))
    releases = {path.stem: json.loads(path.read_text()) for path in FOLDER.glob("*.json")}
    assert {"pk.matmul", "portakern tune"} <= releases["d9ab486"].keys()
    changelog = (FOLDER.parent.parent / "CHANGELOG.md").read_text("utf-8")
    for commit, released in releases.items():
        faults = unlisted(released, current, notices(changelog, commit))
        assert not faults, 'Undo these, or name each in backquotes under "Upgrading".'


X, AXIS = ["x", "POSITIONAL_OR_KEYWORD", REQUIRED], ["axis", "KEYWORD_ONLY", "-1"]


@pytest.mark.parametrize(
    ("current", "fault"),
    [
        ({"f": [X, AXIS, ["more", "KEYWORD_ONLY", "None"]], "g": None}, None),
        ({"f": [[*X[:2], "None"], ["axis", "POSITIONAL_OR_KEYWORD", "-1"]]}, None),
        ({"g": [X, AXIS]}, "f is gone"),
        ({"f": [X]}, "f: axis is gone"),
        ({"f": [["w", X[1], "0"], X, AXIS]}, "f: the positional parameters were ['x']"),
        ({"f": [["x", "POSITIONAL_ONLY", REQUIRED], AXIS]}, "f: x was POSITIONAL_OR_KEYWORD"),
        ({"f": [X, [*AXIS[:2], "0"]]}, "f: axis had the default -1"),
        ({"f": [X, AXIS, ["key", "KEYWORD_ONLY", REQUIRED]]}, "f: key is new and required"),
    ],
)
def test_only_additions_pass(current, fault):
    assert unlisted({"f": [X, AXIS]}, current, []) == ([fault] if fault else [])


@pytest.mark.parametrize(
    ("later", "passes"),
    [
        ("### Upgrading\n\n- `f` has no `axis=`.\n  Transpose first.\n", True),
        ("### Upgrading\n\n- Drop the last of `f(x, axis=0)`.\n\n### Fixed\n", True),
        ("### Upgrading\n\n- `f` is stricter.\n- `g` has no `axis`.\n", False),
        ("### Upgrading\n\n- `f.g` has no `axis`.\n", False),
        ("### Upgrading\n\n- None.\n\n### Fixed\n\n- `f` has no `axis`.\n", False),
        ("", False),
    ],
)
def test_a_break_passes_only_if_a_later_release_lists_it(later, passes):
    own = "### Upgrading\n\n- `f` has another `axis`.\n\nReleased as abc1234.\n"
    items = notices(f"# Changelog\n\n## 2\n\n{later}\n## 1\n\n{own}", "abc1234")
    assert unlisted({"f": [X, AXIS]}, {"f": [X]}, items) == ([] if passes else ["f: axis is gone"])
