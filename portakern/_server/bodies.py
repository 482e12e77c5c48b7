"""The requests' bodies. A parameter that is not here is refused by name."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

from portakern._server.errors import ApiError

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Top = Annotated[StrictInt, Field(ge=0, le=20)]
# The first form that fits is taken, and a list ends at its first wrong item.
Texts = Annotated[
    str
    | Annotated[list[str], Field(min_length=1, fail_fast=True)]
    | Annotated[list[StrictInt], Field(min_length=1, fail_fast=True)]
    | Annotated[
        list[Annotated[list[StrictInt], Field(fail_fast=True)]], Field(min_length=1, fail_fast=True)
    ],
    Field(union_mode="left_to_right"),
]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return (
            {k: x for k, x in given.items() if x is not None} if isinstance(given, dict) else given
        )


class Body(_Strict):
    model: str | None = None
    user: str | None = None

    @classmethod
    def read(cls, text: bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            first = max(error.errors()[:16], key=lambda each: len(each["loc"]))
            steps = (
                step for step in first["loc"] if str(step).isidentifier() or isinstance(step, int)
            )
            name = f"{'.'.join(str(step) for step in steps if step != 'str'):.200}"
            problem = "it is not supported" if first["type"] == "extra_forbidden" else first["msg"]
            raise ApiError(f"{name or 'The body'}: {problem}.", name or None) from None


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _Schema(_Strict):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # It always is.


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class Generation(Body):
    max_tokens: Annotated[StrictInt, Field(ge=0)] | None = None
    n: Annotated[StrictInt, Field(ge=1)] = 1
    seed: StrictInt | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: _Format = _Format(type="text")
    # These are not OpenAI's.
    top_k: StrictInt | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    regex: str | None = None


class Completion(Generation):
    prompt: Texts
    echo: bool = False
    logprobs: _Top | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Function(_Strict):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: _Function


class _Called(BaseModel):
    name: str
    arguments: str | dict[str, Any]


class _ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Called


class Message(BaseModel):
    """Clients send answers back whole, so other keys are passed over."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[_Part], Field(fail_fast=True)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class Chat(Generation):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True  # It allows several calls, and one is made.
    store: Literal[False] = False
    modalities: list[Literal["text"]] = []
    metadata: dict[str, str] = {}


class Embeddings(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: StrictInt | None = None


def rows_of(given: str | list[Any]) -> list[Any]:
    """Each is a text, or a list of tokens."""
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given
