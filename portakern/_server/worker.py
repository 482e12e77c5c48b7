"""Runs the engine on a thread of its own, for requests on an event loop."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from portakern._server.errors import ApiError
from portakern._server.metrics import Metrics
from portakern.models import Engine, Event, RequestError

MOST_OPEN = 256  # sequences, running or waiting
_CALL_SECONDS, _MOST_STEPS = 0.1, 8  # A new request may wait for one call of the engine.


@dataclasses.dataclass(eq=False)
class Job:
    """One HTTP request's sequences. Its inbox gets their events, by the sequence's index."""

    worker: "Worker"
    inbox: asyncio.Queue[list[tuple[int, Event]] | ApiError] = dataclasses.field(
        default_factory=asyncio.Queue
    )
    ids: list[int] = dataclasses.field(default_factory=list)
    started: float = dataclasses.field(default_factory=time.monotonic)
    has_begun: bool = False

    async def events(self) -> list[tuple[int, Event]]:
        if isinstance(got := await self.inbox.get(), ApiError):
            raise got
        return got

    def end(self, index: int) -> None:
        self.worker.commands.put(lambda: self.worker.cancel(self.ids[index : index + 1]))


class Worker:
    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine, self._metrics = engine, metrics
        self.commands = queue.SimpleQueue[Callable[[], None] | None]()
        self.failure: ApiError | None = None
        self._owners: dict[int, tuple[Job, int]] = {}
        self._open, self._steps = 0, 1

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._run, name="portakern engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.commands.put(None)
            await asyncio.to_thread(thread.join)

    def check_room(self, count: int) -> None:
        if count > MOST_OPEN:
            raise ApiError(f"A request may ask for {MOST_OPEN} sequences, and not {count}.", "n")
        if self._open + count > MOST_OPEN:
            raise ApiError(
                f"The queue of {MOST_OPEN} sequences is full. Try again soon.", None, 429
            )

    @contextlib.asynccontextmanager
    async def job(self, sequences: Sequence[Mapping[str, Any]]) -> AsyncIterator[Job]:
        """Each is the arguments of `Engine.add`. However the block ends, they end with it."""
        self.check_room(len(sequences))
        job = Job(self)
        self._open += len(sequences)
        self._metrics.open.set(self._open)
        try:
            self.commands.put(functools.partial(self._add, job, sequences))
            await job.events()  # none, unless it is refused
            yield job
        finally:
            self.commands.put(lambda: self.cancel(job.ids))
            self._open -= len(sequences)
            self._metrics.open.set(self._open)

    # The rest runs on the engine's thread.

    def cancel(self, ids: Sequence[int]) -> None:
        for each in ids:
            if self._owners.pop(each, None):
                self._engine.cancel(each)

    def _run(self) -> None:
        while True:
            self._metrics.free.set(self._engine.free_tokens)
            try:
                if self._owners and self.commands.empty():
                    self._step()
                elif (command := self.commands.get()) is None:
                    return
                else:
                    command()
            except Exception:  # Such as the device's running out of memory.
                logging.getLogger(__name__).exception("The engine failed.")
                self.failure = ApiError("The engine has failed. Restart the server.", None, 503)
                self._send({job: self.failure for job, _ in self._owners.values()})
                self._owners.clear()

    def _add(self, job: Job, sequences: Sequence[Mapping[str, Any]]) -> None:
        try:
            for index, arguments in enumerate(() if self.failure else sequences):
                job.ids.append(self._engine.add(**arguments))
                self._owners[job.ids[-1]] = job, index
        except Exception as error:  # A request that is not added leaves the engine as it was.
            self.cancel(job.ids)
            self._send({job: ApiError(str(error))})
        else:
            self._metrics.tokens.labels("prompt").inc(sum(len(x["tokens"]) for x in sequences))
            self._send({job: self.failure or []})

    def _step(self) -> None:
        start = time.monotonic()
        try:
            events = self._engine.step(self._steps)
        except RequestError as error:
            job, _ = self._owners[error.request]
            self.cancel(job.ids)
            self._send({job: ApiError(str(error), None, 422)})
            return
        if events:
            steps = len(events) / len({event.request for event in events})
            wanted = _CALL_SECONDS * steps / max(time.monotonic() - start, 1e-6)
            self._steps = min(max(int(wanted), 1), _MOST_STEPS)
        by_job: dict[Job, list[tuple[int, Event]]] = {}
        for event in events:
            job, index = (self._owners.pop if event.finished else self._owners.__getitem__)(
                event.request
            )
            by_job.setdefault(job, []).append((index, event))
            if not job.has_begun:
                job.has_begun = True
                self._metrics.first_token.observe(time.monotonic() - job.started)
        self._metrics.tokens.labels("completion").inc(len(events))
        self._send(by_job)

    def _send(self, messages: Mapping[Job, list[tuple[int, Event]] | ApiError]) -> None:
        def deliver() -> None:
            for job, message in messages.items():
                job.inbox.put_nowait(message)

        if messages:
            self._loop.call_soon_threadsafe(deliver)
