"""What both kinds of completion share: from a body to the engine's requests, and back to text."""

import dataclasses
import hashlib
import json
import os
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from portakern._checkpoints.tokenizer import TextStream
from portakern._server.bodies import Generation
from portakern._server.errors import ApiError
from portakern._server.served import Served
from portakern._server.worker import Job
from portakern.models import Event, Grammar

Json = dict[str, Any]
MOST_GRAMMAR_CHARACTERS = 1 << 16
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclasses.dataclass
class Piece:
    """What a choice has gained."""

    text: str = ""
    events: list[Event] = dataclasses.field(default_factory=list)
    reason: str | None = None

    def extend(self, other: "Piece") -> None:
        self.text, self.reason = self.text + other.text, other.reason
        self.events += other.events


class _Text:
    """Ends at the first stop string, and holds back what may be the start of one."""

    def __init__(self, stream: TextStream, stops: Sequence[str]) -> None:
        self._stream, self._stops, self._held = stream, stops, ""

    def add(self, event: Event) -> Piece:
        text = (
            self._held
            + self._stream.add(event.token)
            + (self._stream.finish() if event.finished else "")
        )
        if found := [(start + len(x), start) for x in self._stops if (start := text.find(x)) >= 0]:
            return Piece(text[: min(found)[1]], [event], "stop")
        first = max(len(text) - max(map(len, self._stops), default=0), 0)
        doubts = (
            i for i in range(first, len(text)) if any(x.startswith(text[i:]) for x in self._stops)
        )
        end = len(text) if event.finished else next(doubts, len(text))
        self._held = text[end:]
        return Piece(text[:end], [event], event.reason)


class Answer:
    """Making one tokenizes and compiles a grammar, so that belongs on a thread."""

    kinds: ClassVar[tuple[str, str, str]]  # the id's prefix, and the whole's and a chunk's `object`

    def __init__(
        self, served: Served, body: Generation, prompts: list[list[int]], **own: Any
    ) -> None:
        self.served, self.body, self.prompts = served, body, prompts
        given = {name: x for name in _SAMPLING if (x := getattr(body, name)) is not None}
        shared = served.sampling_defaults | given | own
        shared |= {"adapter": served.adapter_for(body.model), "logit_bias": body.logit_bias}
        shared |= {
            "presence_penalty": body.presence_penalty,
            "frequency_penalty": body.frequency_penalty,
        }
        shared["stop_tokens"] = () if body.ignore_eos else served.stop_tokens
        shared["constraint"] = self._grammar(own.get("constraint"))
        self.sequences = [
            shared | {"tokens": prompt, "key": _key(body.seed, choice)}
            for prompt in prompts
            for choice in range(body.n)
        ]
        self._head = {"id": f"{self.kinds[0]}-{uuid.uuid4().hex}", "created": int(time.time())}
        self._count = 0

    def context(self, index: int) -> Sequence[int]:
        """The tokens that a choice's text goes on from."""
        return ()

    def whole(self, index: int, piece: Piece) -> Json:
        raise NotImplementedError

    def deltas(self, index: int, piece: Piece) -> Iterator[Json]:
        raise NotImplementedError

    async def collected(self, job: Job) -> Json:
        wholes = [Piece() for _ in self.sequences]
        async for pieces in self._pieces(job):
            for index, piece in pieces.items():
                wholes[index].extend(piece)
        choices = [
            {"index": index} | self.whole(index, piece) for index, piece in enumerate(wholes)
        ]
        return self._object(1, choices) | {"usage": self._usage()}

    async def streamed(self, job: Job) -> AsyncIterator[str]:
        try:
            async for pieces in self._pieces(job):
                choices = (
                    {"index": i} | x for i, piece in pieces.items() for x in self.deltas(i, piece)
                )
                yield "".join(_data(self._object(2, [choice])) for choice in choices)
            if self.body.stream_options.include_usage:
                yield _data(self._object(2, []) | {"usage": self._usage()})
        except ApiError as error:
            yield _data(error.body)
        yield "data: [DONE]\n\n"

    async def _pieces(self, job: Job) -> AsyncIterator[dict[int, Piece]]:
        stops = [self.body.stop] if isinstance(self.body.stop, str) else self.body.stop
        texts = {}
        for index in range(len(self.sequences)):
            texts[index] = _Text(stream := self.served.tokenizer.stream(), stops)
            for token in self.context(index):
                stream.add(token)
        while texts:
            pieces: dict[int, Piece] = {}
            for index, event in await job.events():
                if index in texts:
                    pieces.setdefault(index, Piece()).extend(piece := texts[index].add(event))
                    self._count += self.body.max_tokens != 0
                    if piece.reason:
                        del texts[index]
                        job.end(index)
            yield pieces

    def _object(self, kind: int, choices: list[Json]) -> Json:
        model = self.body.model or self.served.name
        return self._head | {"object": self.kinds[kind], "model": model, "choices": choices}

    def _usage(self) -> Json:
        read = sum(map(len, self.prompts))
        return {
            "prompt_tokens": read,
            "completion_tokens": self._count,
            "total_tokens": read + self._count,
        }

    def _grammar(self, of_tools: Grammar | None) -> Grammar | None:
        wanted, regex = self.body.response_format, self.body.regex
        if (wanted.type != "text") + (regex is not None) + (of_tools is not None) > 1:
            raise ApiError(
                "Only one of response_format, regex and a forced tool can hold.", "response_format"
            )
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise ApiError(
                "response_format needs both that type and json_schema.", "response_format"
            )
        if wanted.type != "text":
            schema = wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"}
            return grammar_of(self.served, schema, "response_format")
        return of_tools if regex is None else grammar_of(self.served, regex, "regex")


def grammar_of(served: Served, given: Mapping[str, Any] | str, param: str) -> Grammar:
    if (size := len(json.dumps(given))) > MOST_GRAMMAR_CHARACTERS:
        raise ApiError(
            f"{param} has {size} characters, and the limit is {MOST_GRAMMAR_CHARACTERS}.", param
        )
    try:
        if isinstance(given, str):
            return Grammar.from_regex(given, served.tokenizer)
        return Grammar.from_json_schema(given, served.tokenizer)
    except ValueError as error:
        raise ApiError(f"{param}: {error}", param) from None


def finite(log_probability: float) -> float:
    """JSON has no infinity."""
    return max(log_probability, -9999.0)


def _key(seed: int | None, choice: int) -> np.ndarray:
    bits = os.urandom(8) if seed is None else hashlib.sha256(f"{seed} {choice}".encode()).digest()
    return np.frombuffer(bits, np.uint32, 2)


def _data(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
