"""The routes, and who may use them."""

import asyncio
import contextlib
import functools
import hmac
import ipaddress
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from portakern._server import bodies
from portakern._server.chat import ChatAnswer
from portakern._server.choices import Answer
from portakern._server.completions import CompletionAnswer
from portakern._server.embeddings import embeddings
from portakern._server.errors import ApiError
from portakern._server.served import Served
from portakern._server.worker import MOST_OPEN

MOST_BODY_BYTES = 4 << 20
_BODY_SECONDS = 30  # A request holds a place in the queue meanwhile.
_GONE = 499  # nginx's status for a client that has left
_Body = TypeVar("_Body", bound=bodies.Body)
Reply = Callable[[Response], Awaitable[None]]
Handler = Callable[[Request, Reply], Awaitable[None]]


def application(served: Served, api_key: str | None) -> Starlette:
    api = _Api(served)
    handlers: dict[str, tuple[str, Handler]] = {
        "/v1/models": ("GET", api.models),
        "/v1/models/{name:path}": ("GET", api.models),
        "/v1/chat/completions": ("POST", functools.partial(api.generate, bodies.Chat, ChatAnswer)),
        "/v1/completions": (
            "POST",
            functools.partial(api.generate, bodies.Completion, CompletionAnswer),
        ),
        "/v1/embeddings": ("POST", api.embeddings),
        "/metrics": ("GET", api.metrics),
    }
    routes = [
        Route(path, _Endpoint(handler, path, served, api_key), methods=[method])
        for path, (method, handler) in handlers.items()
    ]

    async def health(_: Request) -> Response:
        failure = served.engine and served.worker.failure
        return failure.response if failure else JSONResponse({"status": "ok"})

    async def unknown(_: Request, error: Any) -> Response:
        status, detail = (
            (error.status_code, error.detail)
            if isinstance(error, HTTPException)
            else (500, "Failed")
        )
        return ApiError(f"{detail}.", None, status).response

    return Starlette(
        routes=[*routes, Route("/health", health)],
        exception_handlers={HTTPException: unknown, Exception: unknown},
        lifespan=lambda _: served.worker.running() if served.engine else contextlib.nullcontext(),
    )


class _Endpoint:
    def __init__(self, handler: Handler, path: str, served: Served, api_key: str | None) -> None:
        self._handler, self._path, self._served, self._api_key = handler, path, served, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _GONE

        async def reply(response: Response) -> None:
            nonlocal status
            status = response.status_code
            await response(scope, _never, send)

        try:
            self._admit(request := Request(scope, receive))
            await self._handler(request, reply)
        except ApiError as error:
            await reply(error.response)
        except ValueError as error:  # as from the tokenizer
            await reply(ApiError(str(error)).response)
        except ClientDisconnect:
            status = _GONE
        self._served.metrics.requests.labels(self._path, status).inc()

    def _admit(self, request: Request) -> None:
        if self._api_key is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.encode("latin-1"), self._api_key.encode())
            if not is_right or scheme.lower() != "bearer":
                raise ApiError("Give the server's key, as `Authorization: Bearer KEY`.", None, 401)
            return
        # A page in the user's browser could otherwise reach this, as by DNS rebinding.
        urls = f"//{request.headers.get('host', 'localhost')}", request.headers.get("origin")
        if not all(_is_loopback(url) for url in urls if url is not None):
            raise ApiError("With no API key, the server answers only as localhost.", None, 403)


async def _never() -> Any:
    """The handler itself watches for the client's leaving."""
    return await asyncio.Future()


def _is_loopback(url: str) -> bool:
    with contextlib.suppress(ValueError):
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


class _Api:
    def __init__(self, served: Served) -> None:
        self._served, self._started, self._count = served, int(time.time()), 0
        self._embedding = asyncio.Lock()

    async def models(self, request: Request, reply: Reply) -> None:
        common = {"object": "model", "created": self._started, "owned_by": "portakern"}
        if (name := request.path_params.get("name")) is not None:
            self._served.adapter_for(name)
            await reply(JSONResponse({"id": name} | common))
        else:
            listed = [{"id": x} | common for x in (self._served.name, *self._served.adapters)]
            await reply(JSONResponse({"object": "list", "data": listed}))

    async def metrics(self, request: Request, reply: Reply) -> None:
        text = prometheus_client.generate_latest(self._served.metrics.registry)
        await reply(Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST))

    async def generate(
        self,
        kind: type[_Body],
        make: Callable[[Served, _Body], Answer],
        request: Request,
        reply: Reply,
    ) -> None:
        async def work(body: _Body) -> None:
            answer = await asyncio.to_thread(make, self._served, body)
            async with self._served.worker.job(answer.sequences) as job:
                if answer.body.stream:
                    await reply(
                        StreamingResponse(answer.streamed(job), media_type="text/event-stream")
                    )
                else:
                    await reply(JSONResponse(await answer.collected(job)))

        await self._while_connected(request, kind, work)

    async def embeddings(self, request: Request, reply: Reply) -> None:
        async def work(body: bodies.Embeddings) -> None:
            async with self._embedding:
                found = await asyncio.to_thread(embeddings, self._served, body)
            await reply(JSONResponse(found))

        await self._while_connected(request, bodies.Embeddings, work)

    async def _while_connected(
        self, request: Request, kind: type[_Body], work: Callable[[_Body], Awaitable[None]]
    ) -> None:
        if self._count >= MOST_OPEN:
            raise ApiError(f"{MOST_OPEN} requests are open. Try again soon.", None, 429)
        self._count += 1
        try:
            working = asyncio.ensure_future(work(kind.read(await _body_of(request))))
            leaving = asyncio.ensure_future(request.receive())
            try:
                await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                working.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await working
        finally:
            self._count -= 1


async def _body_of(request: Request) -> bytes:
    too_large = ApiError(f"The body may have {MOST_BODY_BYTES:,} bytes.", None, 413)
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MOST_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"The body must arrive within {_BODY_SECONDS} seconds.", None, 408) from None
    return bytes(body).removeprefix(b"\xef\xbb\xbf")
