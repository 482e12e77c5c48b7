"""Prints the public interface as JSON. Each release's is kept in this folder."""

import argparse
import contextlib
import dataclasses
import inspect
import json
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
from flax import nnx

import portakern as pk
from portakern._cli import main

TINY_MODEL = Path(__file__).parent.parent / "models" / "fixtures" / "llama"
REQUIRED = "<required>"
_PROTOCOLS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")


def describe():
    """Each name that a program can use, with its parameters if it has any."""
    model = pk.models.load(TINY_MODEL, device="cpu")
    found = _module("pk", pk) | _commands()
    for name, value in {"load()": model, **_returned_objects()}.items():
        fields = {f"{name}.{key}": None for key in getattr(value, "__dict__", ()) if key[0] != "_"}
        found |= fields | _members(name, type(value))
    paths = (".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(model)))
    return found | {f"load().{path}": None for path in paths}


def _returned_objects():
    """Those whose classes have no public name."""
    x, calls = jnp.ones((2, 8)), []
    spy = {"name": "spy", "priority": 99, "supports": lambda call: calls.append(call) or "no"}
    pk.register(pk.rms_norm, platform="cpu", forward=lambda x: x, **spy)
    with pk.device.track_memory("cpu") as usage:
        explanation = pk.explain(pk.rms_norm, x)
    return {
        "load_tokenizer()": pk.models.load_tokenizer(TINY_MODEL),
        "explain()": explanation,
        "explain()[0]": explanation[0],
        "supports(call)": calls[0],
        "precompile()": pk.precompile(jnp.negative, x, batch_sizes=[2]),
        "track_memory()": usage,
        "nnx.accelerate()": pk.nnx.accelerate(nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))),
    }


def _module(prefix, module):
    found = {}
    for name in dir(module) if module is pk else module.__all__:
        value, path = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(value):
            found |= _module(path, value)
        elif inspect.isclass(value):
            found |= {path: _parameters(value.__init__)} | _members(path, value)
        else:
            found[path] = _parameters(value)
    return found


def _members(prefix, kind):
    names = (
        {field.name for field in dataclasses.fields(kind)}
        if dataclasses.is_dataclass(kind)
        else set()
    )
    for base in kind.__mro__:
        if base.__module__.startswith("portakern"):
            names |= vars(base).keys()
    return {
        f"{prefix}.{name}": _parameters(value) if inspect.isroutine(value) else None
        for name in names
        if not name.startswith("_") or name in _PROTOCOLS
        for value in [getattr(kind, name, None)]
    }


def _parameters(function):
    """Rows of name, kind and default."""
    if not callable(function):
        return None
    return [
        [name, each.kind.name, REQUIRED if each.default is each.empty else _literal(each.default)]
        for name, each in inspect.signature(function).parameters.items()
        if name not in ("self", "cls")
    ]


def _literal(value):
    return repr(value) if isinstance(value, str | int | float | tuple | None) else "<object>"


def _commands():
    """A command is like a function, and each of a flag's choices is a name of its own."""
    parsers, found = [], {}

    def stop(parser, _):
        parsers.append(parser)
        raise EOFError

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
        contextlib.suppress(EOFError),
    ):
        main([])
    (commands,) = (action.choices for action in parsers[0]._actions if action.choices)
    for command, parser in commands.items():
        rows = found[f"portakern {command}"] = []
        for action in parser._actions:
            default = REQUIRED if action.required else _literal(action.default)
            kind = "FLAG" if action.nargs == 0 else "KEYWORD_ONLY"
            rows += [[flag, kind, default] for flag in action.option_strings]
            if not action.option_strings:
                rows.append([action.dest, "POSITIONAL_ONLY", default])
            found |= {f"portakern {command} {action.dest}={c}": None for c in action.choices or ()}
    return found


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(rows)}" for name, rows in sorted(describe().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
