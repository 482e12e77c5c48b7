"""A model's tokenizer, and the chat template that goes with it."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from portakern._checkpoints.gguf.container import is_gguf
from portakern._checkpoints.settings import Settings
from portakern._checkpoints.tokenizer import chat, files, rendering, special
from portakern._checkpoints.tokenizer.backend import Backend
from portakern._ops.arguments import as_flag


class Tokenizer:
    """Turns text into a model's tokens, and back. `pk.models.load_tokenizer` makes one."""

    def __init__(
        self, backend: Backend, templates: dict[str, str], doubt: str | None = None
    ) -> None:
        self._backend, self._templates, self._doubt = backend, templates, doubt

    def encode(
        self, text: str, *, add_special_tokens: bool = True, parse_special: bool = True
    ) -> list[int]:
        """The tokens of plain text.

        Args:
          text: a string.
          add_special_tokens: whether to add the tokens that the model wants round a text.
          parse_special: whether text that spells a special token, such as "<|im_end|>", becomes
            that token. With False it stays text.
        """
        if not isinstance(text, str):
            raise ValueError(f"text must be a string, got {type(text).__name__}.")
        return self._backend.encode(
            text,
            as_flag("add_special_tokens", add_special_tokens),
            as_flag("parse_special", parse_special),
        )

    def encode_chat(
        self,
        messages: str | Iterable[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        parse_special: bool = False,
        **template_variables: Any,
    ) -> list[int]:
        """The tokens of a conversation, through the model's chat template.

        Args:
          messages: mappings with a "role" and a "content" or "tool_calls", or one string from the
            user. A model with no template gets the contents as they are, a line apart.
          add_generation_prompt: whether to end with the header of the next reply. Pass False to
            train on a finished exchange.
          parse_special: as in `encode`, for the messages and the variables. By default only the
            template can make a special token, so a message cannot forge a turn.
          **template_variables: such as `tools`, `documents` or `enable_thinking`.
        """
        given = chat.variables(messages, template_variables)
        given["add_generation_prompt"] = as_flag("add_generation_prompt", add_generation_prompt)
        parse_special = as_flag("parse_special", parse_special)
        if self._doubt:
            raise ConnectionError(self._doubt)
        if not self._templates:
            return self.encode(chat.joined(given["messages"]), parse_special=parse_special)
        template = chat.pick_template(self._templates, given)
        shown = given if parse_special else self._backend.disguise.apply(given)
        text = rendering.render(template, self._backend.named | shown)
        if shown == given:
            return self._backend.encode(text, False, True)
        return self._backend.encode_disguised(text)

    def decode(self, tokens: Iterable[Any]) -> str:
        """The text of one row of tokens, without special ones or the -1s after a stop token."""
        row = np.asarray(tokens if hasattr(tokens, "shape") else list(tokens))
        if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
            raise ValueError(
                f"tokens must be one row of integers, got {row.dtype}{list(row.shape)}."
            )
        return self._backend.decode(row.tolist())

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, which may be part of a character, or a special one's name."""
        return self._backend.token_bytes(token)

    def stream(self) -> "TextStream":
        """A decoder for tokens that come one at a time."""
        return TextStream(self._backend)

    def _encode_within(self, text: str, length: int, lower_case: bool) -> list[int]:
        """As `encode`, but the text is cut so that it and its special tokens fit `length`."""
        backend = self._backend.lowering if lower_case else self._backend
        if (excess := len(tokens := backend.encode(text, True, True)) - length) <= 0:
            return tokens
        own = backend.encode(text, False, True)
        if excess > len(own):
            raise ValueError(f"max_seq_length, {length}, has no room for the special tokens.")
        start = next(i for i in range(len(tokens)) if tokens[i : i + len(own)] == own)
        if backend.settings.one_of("truncation_side", "right", ("left", "right")) == "right":
            start += len(own) - excess
        return tokens[:start] + tokens[start + excess :]

    def _is_special(self, token: int) -> bool:
        return self._backend.is_silent(token)

    @property
    def _max_length(self) -> int | None:
        return files.length_limit(self._backend.settings)

    @property
    def _end_tokens(self) -> tuple[int, ...]:
        token = self._backend.token_id(self._backend.named.get("eos_token", ""))
        return () if token is None else (token,)


class TextStream:
    """The pieces that `add` and then `finish` give make up what `decode` gives for the row."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # A token's text can depend on those before it, so a few that were shown stay in view.
        self._seen: list[int] = []
        self._new: list[int] = []
        self._shown = 0

    def add(self, token: Any) -> str:
        """The text that is now complete. A character that spans tokens comes with its last."""
        try:
            token = operator.index(token)
        except TypeError:
            raise ValueError(f"token must be one integer, got {token!r}.") from None
        if self._backend.is_silent(token):
            return ""
        self._new.append(token)
        row = self._seen + self._new
        text = self._backend.decode(row)
        if self._backend.ends_inside_a_character(row, text):
            piece, self._shown = text[self._shown : -1], len(text) - 1
            return piece
        return self.finish()

    def finish(self) -> str:
        """What is left: a replacement character, if the row ended inside a character."""
        piece = self._backend.decode(self._seen + self._new)[self._shown :]
        self._seen, self._new = self._new or self._seen, []
        self._shown = len(self._backend.decode(self._seen))
        return piece


def read_tokenizer(source: str | os.PathLike[str], revision: str | None = None) -> Tokenizer:
    texts, doubt = files.read_in_part(source, revision)
    definition = "tokenizer.ggml" if is_gguf(source) else files.DEFINITION
    if not texts:
        raise FileNotFoundError(f"{source} has no {definition}.")
    settings = files.parsed(source, texts, files.SETTINGS)
    tokens = special.read(source, texts, settings)
    backend = Backend(f"{source}: {definition}", texts[files.DEFINITION], tokens, settings)
    return Tokenizer(backend, _templates(texts, settings), doubt)


def _templates(texts: Mapping[str, str], settings: Settings) -> dict[str, str]:
    if texts.get(files.TEMPLATE):
        return {"default": texts[files.TEMPLATE]}
    given = settings.get("chat_template", {})
    if isinstance(given, str):
        return {"default": given}
    if isinstance(given, list) and all(isinstance(each, dict) for each in given):
        given = {str(each.get("name")): each.get("template") for each in given}
    if not (isinstance(given, dict) and all(isinstance(text, str) for text in given.values())):
        raise settings.error("chat_template must be text, or a list of names with templates.")
    return given
