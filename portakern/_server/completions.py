"""/v1/completions."""

from collections.abc import Iterator, Sequence
from typing import Any

from portakern._server.bodies import Completion, rows_of
from portakern._server.choices import Answer, Json, Piece, finite
from portakern._server.served import Served

_USUAL_TOKENS = 16  # as at OpenAI
_CONTEXT = 4  # A token's text may depend on those before it, as for a leading space.


class CompletionAnswer(Answer):
    kinds = "cmpl", "text_completion", "text_completion"
    body: Completion

    def __init__(self, served: Served, body: Completion) -> None:
        self._given = rows_of(body.prompt)
        served.worker.check_room(len(self._given) * body.n)
        prompts = [served.tokenizer.encode(x) if isinstance(x, str) else x for x in self._given]
        super().__init__(
            served,
            body,
            prompts,
            max_new_tokens=_USUAL_TOKENS if body.max_tokens is None else max(body.max_tokens, 1),
            top_log_probabilities=body.logprobs or 0,
            prompt_log_probabilities=body.echo and body.logprobs is not None,
        )
        self._offsets: dict[int, int] = {}

    def context(self, index: int) -> Sequence[int]:
        return self.prompts[index // self.body.n][-_CONTEXT:]

    def deltas(self, index: int, piece: Piece) -> Iterator[Json]:
        yield self.whole(index, piece)

    def whole(self, index: int, piece: Piece) -> Json:
        scored: list[tuple[int, Any, Any]] = [
            (x.token, x.log_probability, x.top) for x in piece.events
        ]
        text, reason = piece.text, piece.reason
        if self.body.max_tokens == 0:
            text, reason, scored = "", "length", []
        if self.body.echo and index not in self._offsets:
            given, first = self._given[index // self.body.n], self.prompts[index // self.body.n][0]
            text = (given if isinstance(given, str) else self.served.tokenizer.decode(given)) + text
            scored = [(first, None, None), *(piece.events[0].prompt or ()), *scored]
        self._offsets.setdefault(index, 0)
        logprobs = None if self.body.logprobs is None else self._logprobs(index, scored)
        return {"text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, index: int, scored: list[tuple[int, Any, Any]]) -> Json:
        found: Json = {
            key: [] for key in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }
        for token, value, top in scored:
            # Of the tokens that read alike, the likeliest stays.
            pairs = () if top is None else sorted([*top, (token, value)], key=lambda pair: pair[1])
            likeliest = {self._name(each): finite(x) for each, x in pairs}
            row = (
                self._name(token),
                value and finite(value),
                likeliest or None,
                self._offsets[index],
            )
            for column, entry in zip(found.values(), row, strict=True):
                column.append(entry)
            self._offsets[index] += len(row[0])
        return found

    def _name(self, token: int) -> str:
        return self.served.tokenizer.token_bytes(token).decode(errors="replace")
