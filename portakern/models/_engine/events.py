"""What a step's samples mean for a request: its events, or its error."""

from collections.abc import Iterator
from typing import NamedTuple

from portakern.models import _prompts
from portakern.models._blocks.decoder import Decoder
from portakern.models._engine import sampler
from portakern.models._engine.request import Reason, Request, Scored, Top
from portakern.models._engine.sampler import Sampled
from portakern.models._engine.scheduler import Part


class Event(NamedTuple):
    """A request's next token.

    Attributes:
      request: the id that `Engine.add` returned.
      token: the token. A stop token is given too.
      log_probability: the model's own for that token, before any penalty or temperature.
      finished: whether this is the request's last event.
      reason: why: "stop" for a stop token or a constraint's end, or "length". Otherwise None.
      top: the likeliest tokens with their log probabilities, as many as were asked for.
      prompt: in a request's first event, if it was asked for: the `token`, `log_probability` and
        `top` of each of the prompt's tokens after the first.
    """

    request: int
    token: int
    log_probability: float
    finished: bool
    reason: Reason | None
    top: Top = ()
    prompt: tuple[Scored, ...] | None = None


class RequestError(ValueError):
    """One request has failed, and is cancelled. `request` is its id. The others go on."""

    def __init__(self, message: str, request: int = -1) -> None:
        super().__init__(message)
        self.request = request


def accepted(part: Part, samples: Iterator[Sampled], model: Decoder) -> Iterator[Event]:
    """After a draft token, a sample counts only if that was right."""
    request = part.request
    for index, sampled in enumerate(samples):
        token, log_probability, top = scored(request, sampled, model)
        scores = None if request.new_tokens else request.prompt_scores
        try:
            reason = request.append(token)
        except Exception as error:  # A user's constraint may raise anything.
            message = f"The constraint of request {request.id} failed: {error}"
            raise RequestError(message, request.id) from error
        prompt = None if scores is None else tuple(scores)
        yield Event(request.id, token, log_probability, bool(reason), reason, top, prompt)
        if reason or (part.drafts and [token] != part.drafts[index : index + 1]):
            return


def scored(request: Request, sampled: Sampled, model: Decoder) -> Scored:
    if (token := int(sampled.token)) == sampler.NOT_FINITE:
        raise RequestError(
            f"The logits for new token {request.new_tokens} of request {request.id} hold NaN or "
            f"infinity. {_prompts.cause_of_nan(model)}",
            request.id,
        )
    if token == sampler.NONE_ALLOWED:
        raise RequestError(
            f"The constraint, bias and processors of request {request.id} allow no token.",
            request.id,
        )
    top = zip(*(each[: request.sampling.top].tolist() for each in sampled[2:]), strict=True)
    return Scored(token, float(sampled.log_probability), tuple(top))
