"""/v1/chat/completions."""

import contextlib
import json
import uuid
from collections.abc import Iterator

from portakern._server.bodies import Chat, Message, Tool
from portakern._server.choices import Answer, Json, Piece, finite, grammar_of
from portakern._server.errors import ApiError
from portakern._server.served import Served

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class ChatAnswer(Answer):
    kinds = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: Chat

    def __init__(self, served: Served, body: Chat) -> None:
        served.worker.check_room(body.n)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        self._forced = _forced_tools(body)
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools] or None
        prompt = served.tokenizer.encode_chat(map(_for_the_template, body.messages), tools=tools)
        schema = {"anyOf": [_call_of(tool, i) for i, tool in enumerate(self._forced)]}
        super().__init__(
            served,
            body,
            [prompt],
            max_new_tokens=body.max_completion_tokens or body.max_tokens,
            top_log_probabilities=body.top_logprobs,
            constraint=grammar_of(served, schema, "tools") if self._forced else None,
        )
        self._unsent: dict[int, Piece] = {}

    def whole(self, index: int, piece: Piece) -> Json:
        message: Json = {"role": "assistant", "content": piece.text}
        reason = piece.reason
        if self._forced and (call := _parsed_call(piece.text)):
            message, reason = message | {"content": None, "tool_calls": [call]}, "tool_calls"
        logprobs = None
        if self.body.logprobs:
            tops = ([self._entry(*pair) for pair in event.top] for event in piece.events)
            entries = (self._entry(event.token, event.log_probability) for event in piece.events)
            logprobs = {
                "content": [x | {"top_logprobs": y} for x, y in zip(entries, tops, strict=True)]
            }
        return {"message": message, "logprobs": logprobs, "finish_reason": reason}

    def deltas(self, index: int, piece: Piece) -> Iterator[Json]:
        """A call of a tool comes whole."""
        if index not in self._unsent:
            yield {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        self._unsent.setdefault(index, Piece()).extend(piece)
        if piece.reason or not self._forced:
            choice, self._unsent[index] = self.whole(index, self._unsent[index]), Piece()
            delta = {key: x for key, x in choice.pop("message").items() if key != "role"}
            for call in delta.get("tool_calls", ()):
                call["index"] = 0
            yield {"delta": delta} | choice

    def _entry(self, token: int, value: float) -> Json:
        raw = self.served.tokenizer.token_bytes(token)
        return {"token": raw.decode(errors="replace"), "logprob": finite(value), "bytes": list(raw)}


def _forced_tools(body: Chat) -> list[Tool]:
    """Those of which one must be called."""
    choice = body.tool_choice
    if choice == "none" or (choice == "auto" and not body.tools):
        return []
    if choice == "auto":
        raise ApiError(
            'tool_choice "auto", the default with tools, is not supported. Give "required", '
            '"none" or a function.',
            "tool_choice",
        )
    tools = [
        x for x in body.tools if isinstance(choice, str) or x.function.name == choice.function.name
    ]
    if not tools:
        raise ApiError("tool_choice needs a function that is among the tools.", "tool_choice")
    return tools


def _call_of(tool: Tool, index: int) -> Json:
    # With an `$id` of their own, the parameters' references still lead within them.
    own = {"$id": f"urn:portakern:{index}", "type": "object"}
    arguments = own | (tool.function.parameters or _NO_ARGUMENTS)
    properties = {"name": {"const": tool.function.name}, "arguments": arguments}
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _parsed_call(text: str) -> Json | None:
    """None if it was cut short. The arguments keep the model's own spelling of their numbers."""
    with contextlib.suppress(ValueError):
        name = json.loads(text)["name"]
        function = {"name": name, "arguments": text.partition('", "arguments": ')[2][:-1]}
        return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
    return None


def _for_the_template(message: Message) -> Json:
    """As Transformers' templates expect it."""
    given = message.model_dump(exclude_none=True)
    parts = message.content or ""
    given["content"] = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
    given["role"] = "system" if message.role == "developer" else message.role
    for function in (call["function"] for call in given.get("tool_calls", ())):
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            function["arguments"] = json.loads(function["arguments"])
    return given
