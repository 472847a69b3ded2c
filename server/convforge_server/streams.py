"""Delivers jobs' events to open streams. One bell listener and one slow poll serve them all."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from sqlalchemy.exc import DBAPIError

from convforge_server.bell import Bell
from convforge_server.errors import NotFoundError
from convforge_server.jobs import ACTIVE, EVENTS_TOPIC
from convforge_server.records import Event
from convforge_server.store.job_queries import JobQueries

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0  # behind the bell
BATCH = 500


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
                events, finished = await asyncio.to_thread(self._read, stream)
                for event in events:
                    stream.sent = event.number
                    yield event
                if len(events) == BATCH:
                    continue
                if finished:
                    return
                await stream.stirred.wait()
        finally:
            self._open.remove(stream)

    def close(self) -> None:
        """Ends every stream, so that none holds up a shutdown. Clients reconnect."""
        self._closing = True
        self._stir({stream.job_id for stream in self._open})

    def _read(self, stream: _Stream) -> tuple[list[Event], bool]:
        # The status is read first: if it is final, the events read after it are all there are.
        try:
            finished = self._queries.row(stream.job_id).status not in ACTIVE
        except NotFoundError:
            return [], True
        return self._queries.events_after(stream.job_id, stream.sent, BATCH), finished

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
                latest = await asyncio.to_thread(self._queries.last_events, job_ids)
            except DBAPIError as error:
                log.warning("could not poll for events: %s", error.orig)
            else:
                self._stir(
                    {each.job_id for each in streams if latest.get(each.job_id) != each.sent}
                )
