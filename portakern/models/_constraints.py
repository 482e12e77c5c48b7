"""Constrained decoding: which tokens a request may have next."""

import copy
import json
from collections.abc import Mapping
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from portakern._checkpoints import optional_import
from portakern._checkpoints.source import one_line
from portakern._checkpoints.tokenizer import Tokenizer

# With free spacing, a small model can write spaces until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@runtime_checkable
class Constraint(Protocol):
    """Follows one request's answer. The engine allows a stop token only when it `is_complete`."""

    def allowed(self) -> NDArray[np.bool_]:
        """For each token, whether it may come next. Those past the array's end may not."""

    def advance(self, token: int) -> None:
        """Is told each token that came, but for a stop token."""

    def is_complete(self) -> bool:
        """Whether the answer may end here."""


class Grammar:
    """Text of a given form, on llguidance. One grammar can constrain any number of requests."""

    def __init__(self, tokenizer: Tokenizer, name: str, grammar: str) -> None:
        if not isinstance(tokenizer, Tokenizer):
            raise ValueError(
                f"tokenizer must come from load_tokenizer, got {type(tokenizer).__name__}."
            )
        self._is_text = tokenizer._backend.is_text
        self._matcher = _matchers()(tokenizer._backend.guidance, grammar, log_level=0)
        if problem := self._matcher.get_error() or "; ".join(self._matcher.get_grammar_warnings()):
            raise ValueError(f"{name} cannot be followed: {one_line(problem):.500}")

    @classmethod
    def from_json_schema(cls, schema: Mapping[str, Any], tokenizer: Tokenizer) -> Self:
        """JSON that is valid under `schema`. A keyword that cannot be enforced is refused."""
        if not isinstance(schema, Mapping):
            raise ValueError(f"schema must be a mapping, got {type(schema).__name__}.")
        try:
            text = json.dumps(dict(schema), allow_nan=False)
            grammar = _matchers().grammar_from_json_schema(text, _SPACING)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"schema is not JSON that can be read: {one_line(error)}") from None
        return cls(tokenizer, "schema", grammar)

    @classmethod
    def from_regex(cls, pattern: str, tokenizer: Tokenizer) -> Self:
        """Text that matches `pattern` whole. There is no lookaround, and no backreference."""
        if not isinstance(pattern, str):
            raise ValueError(f"pattern must be a string, got {type(pattern).__name__}.")
        return cls(tokenizer, "pattern", _matchers().grammar_from_regex(pattern))

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise ValueError(one_line(self._matcher.get_error()))
        return (
            np.unpackbits(bits, count=len(self._is_text), bitorder="little").view(bool)
            & self._is_text
        )

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def is_complete(self) -> bool:
        return bool(self._matcher.is_accepting())

    def _forced(self) -> list[int]:
        """The tokens that must come next."""
        return list(self._matcher.compute_ff_tokens())

    def _forked(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin


def _matchers() -> Any:
    return optional_import("llguidance").LLMatcher
