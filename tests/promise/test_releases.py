"""A program that was written against a release works in every later one."""

import json
from pathlib import Path

import pytest
from device.support import run_python

FOLDER = Path(__file__).parent
REQUIRED = "<required>"


def breaks(released, current):
    for name, before in released.items():
        if name not in current:
            yield f"{name} is gone"
        elif before is not None:
            yield from (f"{name}: {fault}" for fault in changes(before, current[name] or []))


def changes(before, after):
    def positional(rows):
        return [name for name, kind, _ in rows if kind.startswith("POSITIONAL")]

    if positional(after)[: len(positional(before))] != positional(before):
        yield f"the positional parameters were {positional(before)}"
    current = {name: (kind, default) for name, kind, default in after}
    for name, kind, default in before:
        if name not in current:
            yield f"{name} is gone"
        elif current[name][0] not in (kind, kind if "VAR" in kind else "POSITIONAL_OR_KEYWORD"):
            yield f"{name} was {kind}"
        elif default not in (REQUIRED, current[name][1]):
            yield f"{name} had the default {default}"
    for name in current.keys() - {name for name, *_ in before}:
        if current[name][1] == REQUIRED and "VAR" not in current[name][0]:
            yield f"{name} is new and required"


def test_no_released_name_parameter_or_flag_is_lost_or_changed():
    current = json.loads(run_python(str(FOLDER / "interface.py")))
    releases = [json.loads(path.read_text()) for path in FOLDER.glob("*.json")]
    assert any("pk.matmul" in released and "portakern tune" in released for released in releases)
    assert [fault for released in releases for fault in breaks(released, current)] == []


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
    assert list(breaks({"f": [X, AXIS]}, current)) == ([fault] if fault else [])
