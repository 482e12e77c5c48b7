"""Answers a file of requests, one JSON object to a line, as `portakern generate --input` does."""

import argparse
import contextlib
import difflib
import io
import itertools
import json
import queue
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np

from portakern._checkpoints.source import one_line, parse_json
from portakern._checkpoints.tokenizer import Tokenizer
from portakern._cli import progress
from portakern._ops.arguments import is_integer

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_KEYS = ("id", "prompt", "messages", "max_tokens", "seed", *SAMPLING)
# Other programs' keys that change an answer. Any further key is the user's own.
_UNSUPPORTED = (
    *("n", "stop", "system", "tools", "response_format", "logit_bias", "do_sample", "num_beams"),
    *("presence_penalty", "frequency_penalty", "max_new_tokens", "max_completion_tokens"),
)
_LONGEST_LINE = 4 << 20
# More than run at once, so that the engine never waits for the file.
_MOST_QUEUED = 64
_STEPS_AT_ONCE = 8

Result = dict[str, Any]
_Line = tuple[int, str]


def open_text(path: str) -> TextIO:
    """Bytes that are not text spoil only their own line."""
    # Not `sys.stdin` itself, whose lock Python would wait for at exit.
    source = sys.stdin.fileno() if path == "-" else path
    file = open(source, "rb", closefd=path != "-")  # noqa: SIM115
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")


def answer(
    file: TextIO, model: Any, tokenizer: Tokenizer, arguments: argparse.Namespace, seed: int
) -> int:
    """Prints each result as it finishes. The exit status is 1 if any line had an error."""
    from portakern.models._engine import signals

    total = None
    if file.seekable():
        total = sum(1 for _ in _requests(file))
        file.seek(0)
    results = _Job(model, tokenizer, arguments, seed).results(_requests(file))
    errors = 0
    for result in progress.track(results, "Answering", unit="requests", total=total):
        errors += "error" in result
        with signals.held():  # so that no line is left half written
            print(json.dumps(result), flush=True)
    if errors:
        print(f"portakern: {errors} of the results are errors.", file=sys.stderr)
    return int(errors > 0)


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers. One past the limit is cut just after it."""
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(_LONGEST_LINE)
        if not line.isspace():
            yield number, line.removesuffix("\n")


def _requests(file: TextIO) -> Iterator[tuple[int, str]]:
    """The lines, or the numbered items of a file that is one JSON array."""
    lines = _lines(file)
    first = list(itertools.islice(lines, 1))
    items = None
    if first and first[0][1].lstrip().startswith("["):
        first += lines
        with contextlib.suppress(ValueError, RecursionError):
            items = json.loads("\n".join(line for _, line in first))
    if items is None:
        return itertools.chain(first, lines)
    return enumerate((json.dumps(item) for item in items), 1)


def _seems_ours(key: str) -> bool:
    """Whether it is a misspelt key, or one that asks for something that would not be done."""
    key = key.lower().replace("-", "_")
    return key in _UNSUPPORTED or bool(difflib.get_close_matches(key, _KEYS, cutoff=0.85))


class _Job:
    def __init__(
        self, model: Any, tokenizer: Tokenizer, arguments: argparse.Namespace, seed: int
    ) -> None:
        from portakern.models import Engine

        self._engine = Engine(
            model, cache_tokens=arguments.cache_tokens, cache_format=arguments.cache_format
        )
        self._model, self._tokenizer, self._seed = model, tokenizer, seed
        self._defaults = {name: getattr(arguments, name) for name in ("max_tokens", *SAMPLING)}
        self._queued: dict[int, tuple[Result, list[int]]] = {}

    def results(self, lines: Iterator[tuple[int, str]]) -> Iterator[Result]:
        ready, is_open = _read_ahead(lines), True
        while is_open or self._queued:
            has_room = is_open and len(self._queued) < _MOST_QUEUED
            if self._queued and (not has_room or ready.empty()):
                yield from self._step()
            elif isinstance(line := ready.get(), Exception):
                raise line
            elif line is None:
                is_open = False
            else:
                result: Result = {"line": line[0]}
                try:
                    self._queued[self._add(line[1], result)] = result, []
                except ValueError as error:
                    yield result | {"error": f"{one_line(error):.500}"}

    def _add(self, line: str, result: Result) -> int:
        if len(line) > _LONGEST_LINE:
            raise ValueError(f"The line is longer than {_LONGEST_LINE:,} characters, the limit.")
        given = parse_json(line.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}"), "The line")
        if "id" in given:
            json.dumps(given["id"], allow_nan=False)
            result["id"] = given["id"]
        for key in (key for key in given if key not in _KEYS and _seems_ours(key)):
            raise ValueError(f"{key!r} is not a key. A request has {', '.join(_KEYS)}.")
        given = self._defaults | {key: value for key, value in given.items() if value is not None}
        if ("prompt" in given) == ("messages" in given):
            raise ValueError("A request must have either a prompt or messages.")
        if not isinstance(given.get("prompt", ""), str):
            raise ValueError(f"prompt must be text, got {given['prompt']!r}.")
        # pandas writes 4.0 for 4 in any column that has a gap.
        for name in ("max_tokens", "seed", "top_k"):
            if isinstance(value := given.get(name), float) and value.is_integer():
                given[name] = int(value)
        for name in ("max_tokens", "seed"):
            if not is_integer(given.get(name, 0)):
                raise ValueError(f"{name} must be an integer, got {given[name]!r}.")
        if given["max_tokens"] < 1:
            raise ValueError(f"max_tokens must be at least 1, got {given['max_tokens']}.")
        prompt = self._tokenizer.encode_chat(given["prompt" if "prompt" in given else "messages"])
        result["prompt_tokens"] = len(prompt)
        words = (0, given["seed"]) if "seed" in given else (result["line"], self._seed)
        return self._engine.add(
            prompt,
            max_new_tokens=min(
                given["max_tokens"], max(self._model.context_length - len(prompt), 1)
            ),
            key=np.array([word % 2**32 for word in words], np.uint32),
            stop_tokens=(*self._model.stop_tokens, *self._tokenizer._end_tokens),
            **{name: given[name] for name in SAMPLING},
        )

    def _step(self) -> Iterator[Result]:
        from portakern.models import RequestError

        try:
            events = self._engine.step(_STEPS_AT_ONCE)
        except RequestError as error:
            yield self._queued.pop(error.request)[0] | {"error": f"{one_line(error):.500}"}
            return
        for event in events:
            result, tokens = self._queued[event.request]
            tokens.append(event.token)
            if event.finished:
                del self._queued[event.request]
                text = self._tokenizer.decode(tokens)
                yield result | {"new_tokens": len(tokens), "reason": event.reason, "text": text}


def _read_ahead(lines: Iterator[_Line]) -> "queue.Queue[_Line | Exception | None]":
    """So that no answer waits for a later line. None marks the end."""
    ready = queue.Queue[_Line | Exception | None](_MOST_QUEUED)

    def read() -> None:
        try:
            for line in lines:
                ready.put(line)
        except Exception as error:
            ready.put(error)
        ready.put(None)

    threading.Thread(target=read, daemon=True).start()
    return ready
