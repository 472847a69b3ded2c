"""Delivers jobs' events to open streams. One bell listener and one slow poll serve them all."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from sqlalchemy.exc import SQLAlchemyError

from convforge_server.bell import Bell
from convforge_server.errors import NotFoundError, cause
from convforge_server.jobs import ACTIVE, EVENTS_TOPIC
from convforge_server.records import Event
from convforge_server.store.job_queries import JobQueries

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0  # behind the bell
BATCH = 500
# For each crowd of open streams, up to ten, events wait this long to be read together.
CROWD, GATHER_SECONDS = 50, 0.01
READERS = 2  # at once, so that no number of streams holds up requests
# Between two looks at a sweep: at least this long, and this many times as long as a look takes.
REST_SECONDS, REST_FACTOR = 0.1, 4

_Read = tuple[list[Event], bool]  # and whether no more will come


@dataclass(eq=False)
class _Stream:
    job_id: str
    sent: int  # the number of the last event
    stirred: asyncio.Event = field(default_factory=asyncio.Event)


class Streams:
    def __init__(self, queries: JobQueries, bell: Bell) -> None:
        self._queries = queries
        self._bell = bell
        self._open: set[_Stream] = set()
        self._closing = False
        self._threads = ThreadPoolExecutor(READERS + 1)  # slow uploads can fill the loop's own
        self._readers = asyncio.Semaphore(READERS)
        self._unstarted: dict[tuple[str, int], asyncio.Task[_Read | None]] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        with self._bell.listen(EVENTS_TOPIC) as listener:
            loop.add_reader(listener, lambda: self._stir(listener.take()))
            poll = asyncio.create_task(self._poll())
            try:
                yield
            finally:
                poll.cancel()
                loop.remove_reader(listener)

    async def follow(self, job_id: str, after: int) -> AsyncIterator[Event]:
        """Ends after the job's last event, or earlier if the server is stopping."""
        stream = _Stream(job_id, after)
        self._open.add(stream)
        try:
            while not self._closing:
                stream.stirred.clear()
                if (read := await self._shared_read(job_id, stream.sent)) is None:
                    await asyncio.sleep(POLL_SECONDS)
                    continue
                events, finished = read
                for event in events:
                    stream.sent = event.number
                    yield event
                if len(events) == BATCH:
                    continue
                if finished:
                    return
                await stream.stirred.wait()
                await asyncio.sleep(min(len(self._open) // CROWD, 10) * GATHER_SECONDS)
        finally:
            self._open.remove(stream)

    async def changes(self, sweep_id: str) -> AsyncGenerator[None, None]:
        """Yields at once, and then whenever one of its runs may have changed its status."""
        stream = _Stream(sweep_id, 0)  # no job has this id, so every poll stirs it
        self._open.add(stream)
        try:
            while not self._closing:
                stream.stirred.clear()
                began = time.monotonic()
                yield
                await asyncio.sleep(max(REST_SECONDS, REST_FACTOR * (time.monotonic() - began)))
                await stream.stirred.wait()
        finally:
            self._open.remove(stream)

    def close(self) -> None:
        """Ends every stream, so that none holds up a shutdown. Clients reconnect."""
        self._closing = True
        self._stir({stream.job_id for stream in self._open})

    async def _shared_read(self, job_id: str, after: int) -> _Read | None:
        """One read serves all streams at this place that asked before it began. None: it failed."""

        async def read() -> _Read | None:
            async with self._readers:
                del self._unstarted[job_id, after]
                with suppress(SQLAlchemyError):  # the poll logs an outage
                    return await asyncio.wrap_future(
                        self._threads.submit(self._read, job_id, after)
                    )
                return None

        if (job_id, after) not in self._unstarted:
            self._unstarted[job_id, after] = asyncio.create_task(read())
        return await asyncio.shield(self._unstarted[job_id, after])

    def _read(self, job_id: str, after: int) -> _Read:
        if events := self._queries.events_after(job_id, after, BATCH):
            last = events[-1]
            return events, last.kind == "status" and json.loads(last.data)["status"] not in ACTIVE
        try:
            job = self._queries.row(job_id)
        except NotFoundError:
            return [], True
        return [], job.status not in ACTIVE and job.last_event <= after

    def _stir(self, job_ids: set[str]) -> None:
        for stream in self._open:
            if stream.job_id in job_ids:
                stream.stirred.set()

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if not (streams := list(self._open)):
                continue
            try:
                job_ids = {stream.job_id for stream in streams}
                asking = self._threads.submit(self._queries.last_events, job_ids)
                latest = await asyncio.wrap_future(asking)
            except SQLAlchemyError as error:
                log.warning("could not poll for events: %s", cause(error))
            else:
                self._stir(
                    {each.job_id for each in streams if latest.get(each.job_id) != each.sent}
                )
