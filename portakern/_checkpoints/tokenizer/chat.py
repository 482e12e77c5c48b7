"""What a chat template is given, as Transformers gives it."""

import dataclasses
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Templates differ in which of these holds a reply's reasoning.
_REASONING = ("reasoning_content", "thinking", "reasoning")
# A template would ignore these arguments of Transformers' `apply_chat_template`.
_NOT_VARIABLES = frozenset(
    (
        *("chat_template", "continue_final_message", "max_length", "padding", "tokenize"),
        *("return_assistant_tokens_mask", "return_dict", "return_tensors", "truncation"),
    )
)


def variables(messages: Any, others: Mapping[str, Any]) -> dict[str, Any]:
    if refused := others.keys() & _NOT_VARIABLES:
        raise ValueError(f"{min(refused)} is no template's variable, and encode_chat lacks it.")
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if isinstance(messages, Mapping) or not isinstance(messages, Iterable):
        raise ValueError(
            "messages must be a string, or mappings with a role and a content; got one "
            f"{type(messages).__name__}."
        )
    given = {name: _plain(value, name) for name, value in others.items()}
    listed = [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    return {"tools": None, "documents": None, **given, "messages": listed}


def pick_template(templates: Mapping[str, str], given: Mapping[str, Any]) -> str:
    if given["tools"] is not None and "tool_use" in templates:
        return templates["tool_use"]
    if "default" not in templates:
        raise ValueError(f"None of the chat templates is named 'default': {', '.join(templates)}.")
    return templates["default"]


def joined(messages: list[dict[str, Any]]) -> str:
    if not all(isinstance(message.get("content"), str) for message in messages):
        raise ValueError("The model has no chat template, so each message's content must be text.")
    return "\n".join(message["content"] for message in messages)


def _message(given: Any, name: str) -> dict[str, Any]:
    message = _plain(given, name)
    role = message.get("role") if isinstance(message, dict) else None
    # A template would drop the turn of a "User", or write a header that the model never saw.
    if (usual := unicodedata.normalize("NFKC", str(role)).lower().strip(" .")) in _ROLES:
        role = message["role"] = usual
    if role is None or len(message) == 1 or (role == "user" and "content" not in message):
        raise ValueError(
            f"messages must be a string, or mappings with a role and a content; {name} is "
            f"{given!r:.200}."
        )
    message = {key: value for key, value in message.items() if value is not None}
    for key in (key for key in _REASONING if key in message):
        return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _plain(value: Any, name: str) -> Any:
    """Only what JSON can hold, so that a template reaches none of the caller's objects."""
    if isinstance(value, np.ndarray | np.generic):  # as in a table that was read from Parquet
        value = value.tolist()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    elif hasattr(value, "model_dump"):  # as Pydantic's models have
        value = value.model_dump()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(item, f"{name}[{key!r}]") for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [_plain(item, f"{name}[{index}]") for index, item in enumerate(value)]
    raise ValueError(
        f"{name} must be text, a number, a list or a mapping, as in JSON; got a "
        f"{type(value).__name__}."
    )
