"""Reads a model's tokenizer, and the chat template that goes with it."""

import contextlib
import datetime
import json
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from portakern._checkpoints import optional_import
from portakern._checkpoints.gguf import vocabulary
from portakern._checkpoints.gguf.container import is_gguf, open_container
from portakern._checkpoints.source import Source, one_line, read_text

_DEFINITION, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"


class Tokenizer:
    """Turns text into a model's tokens, and back. `pk.models.load_tokenizer` makes one."""

    def __init__(self, backend: Any, template: str | None, special: dict[str, str]) -> None:
        self._backend, self._template, self._special = backend, template, special

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The tokens of plain text, with any that the model wants round it."""
        if not isinstance(text, str):
            raise ValueError(f"text must be a string, got {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"The text is not valid Unicode: {error}.") from None
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: str | Sequence[Mapping[str, Any]]) -> list[int]:
        """The prompt that asks for the next reply, through the model's chat template.

        Args:
          messages: mappings with a "role" and a "content", or one string from the user. A model
            with no template gets the contents as they are, a line apart.
        """
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if not all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in messages):
            raise ValueError("messages must be a string, or mappings with a role and a content.")
        if self._template is None:
            return self.encode("\n".join(message["content"] for message in messages))
        variables = {"messages": messages, "add_generation_prompt": True, **self._special}
        return self.encode(_render(self._template, variables), add_special_tokens=False)

    def decode(self, tokens: Iterable[Any]) -> str:
        """The text of one row of tokens, without special ones or the -1s after a stop token."""
        row = np.asarray(tokens if hasattr(tokens, "shape") else list(tokens))
        if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
            raise ValueError(
                f"tokens must be one row of integers, got {row.dtype}{list(row.shape)}."
            )
        return str(self._backend.decode([operator.index(t) for t in row if t >= 0]))

    @property
    def _end_tokens(self) -> tuple[int, ...]:
        token = self._backend.token_to_id(self._special.get("eos_token", ""))
        return () if token is None else (token,)


def tokenizer_files(source: str | os.PathLike[str]) -> dict[str, str]:
    """The text of each of Transformers' files for it, by name; none if the model has none."""
    if is_gguf(source):
        with contextlib.ExitStack() as files:
            return vocabulary.tokenizer_files(open_container(source, files))
    folder = Source(source)
    if (definition := folder.find(_DEFINITION, optional=False)) is None:
        return {}
    paths = {_DEFINITION: definition} | {name: folder.find(name) for name in (_SETTINGS, _TEMPLATE)}
    return {name: read_text(path) for name, path in paths.items() if path is not None}


def read_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    texts, tokenizers = tokenizer_files(source), optional_import("tokenizers")
    definition = "tokenizer.ggml" if is_gguf(source) else _DEFINITION
    if not texts:
        raise FileNotFoundError(f"{source} has no {definition}.")
    try:
        backend = tokenizers.Tokenizer.from_str(texts[_DEFINITION])
        if hasattr(backend, "compile"):  # from version 1
            backend.truncation = backend.padding = None
            backend = backend.compile()
        else:
            backend.no_truncation()
            backend.no_padding()
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{source}: {definition} is not a tokenizer: {one_line(error)}") from None

    try:
        settings = json.loads(texts.get(_SETTINGS, "{}"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source}: {_SETTINGS} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{source}: {_SETTINGS} must hold a JSON object.")
    named = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token")
    }
    special = {key: value for key, value in named.items() if isinstance(value, str)}
    return Tokenizer(backend, texts.get(_TEMPLATE) or _template(source, settings), special)


def _template(source: Any, settings: dict[str, Any]) -> str | None:
    template = settings.get("chat_template")
    if isinstance(template, list):
        named = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
        template = named.get("default", template)
    if template is not None and not isinstance(template, str):
        raise ValueError(
            f"{source}: chat_template in tokenizer_config.json must be text, or a list with "
            "one named 'default'."
        )
    return template


def _render(template: str, variables: dict[str, Any]) -> str:
    """In Jinja's sandbox, with the helpers that Transformers gives a template."""

    def refuse(message: str) -> None:
        raise ValueError(message)

    environment = optional_import("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols", _generation_tag()],
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    try:
        return str(environment.from_string(template).render(variables))
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ValueError(f"The model's chat template failed: {one_line(error)}") from None


def _generation_tag() -> Any:
    """`{% generation %}` marks the text to train on, and changes nothing in a prompt."""

    def parse(self: Any, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    base = optional_import("jinja2.ext").Extension
    return type("Generation", (base,), {"tags": {"generation"}, "parse": parse})
