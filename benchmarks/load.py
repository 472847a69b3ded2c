"""Loads a server that holds many jobs, with a long queue, open event streams and a busy worker.

It times reads and submissions, and checks that every stream got each event once. The server, its
worker and this load all run on this machine.
"""

import argparse
import asyncio
import gc
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
import sqlalchemy as sa

from benchmarks.cluster import DATABASES, Server, database_server
from convforge_client import Client
from convforge_server.ids import new_id
from convforge_server.services import Services
from convforge_server.settings import Settings
from convforge_server.store.database import read_all
from convforge_server.store.tables import events, jobs

JOB: dict[str, Any] = {"dataset": "digits", "type": "cpu", "model": [], "epochs": 5}
READS_A_SECOND = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=DATABASES, default="sqlite")
    parser.add_argument("--stored", type=int, default=100_000)
    parser.add_argument("--queued", type=int, default=10_000)
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--submitters", type=int, default=16, help="Connections that submit.")
    parser.add_argument("--seconds", type=float, default=10, help="Of each timed part.")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = stack.enter_context(database_server(options.database))
        url = postgres and postgres.new_database()
        settings = {"CONVFORGE_DATABASE_URL": url or ""}
        api = Server("api", folder, settings, folder / "log")
        stack.callback(api.stop)
        worker = Server("worker --type=cpu", folder, settings, folder / "log")
        stack.callback(worker.stop)
        with Client(api.url) as client:
            original = client.train(**JOB)
            original.wait()
        worker.stop()
        database = Services(Settings(data_dir=folder, database_url=url, storage_url=None)).database
        stored = _copy(database, original.id, options.stored)
        print(f"{database.name}; {os.cpu_count()} cores; load average {os.getloadavg()[0]:.1f}")
        gc.freeze()  # or pauses of this process would be counted against the server
        load = asyncio.run(asyncio.wait_for(_measure(api, worker, stored, options), 900))
        wrong = _check(database, load.received)
    sys.exit(bool(wrong))


def _copy(database: sa.Engine, job_id: str, count: int) -> list[str]:
    """Stores copies of a finished job with all its events, since running them would take hours."""
    ids = list({new_id() for _ in range(count)})
    copies = sa.Table("copies", sa.MetaData(), sa.Column("id", sa.String), prefixes=["TEMPORARY"])
    with database.begin() as transaction:
        copies.create(transaction)
        transaction.execute(sa.insert(copies), [{"id": id_} for id_ in sorted(ids)])
        for table, key in ((jobs, jobs.c.id), (events, events.c.job_id)):
            columns = [copies.c.id if column is key else column for column in table.c]
            rows = sa.select(*columns).join_from(copies, table, key == job_id)
            transaction.execute(sa.insert(table).from_select(table.c.keys(), rows))
        copies.drop(transaction)
    return ids


class Load:
    def __init__(self, http: aiohttp.ClientSession, submitters: int) -> None:
        self._http = http
        self._submitters = submitters
        self.submitted: list[str] = []
        self.received: dict[str, list[int]] = {}  # the numbers of each followed job's events

    async def submit(self, count: int = 30_000, seconds: float = 300) -> float:
        """Until either bound. Returns the submissions accepted each second."""
        began, before, turns = time.perf_counter(), len(self.submitted), iter(range(count))

        async def submitter() -> None:
            for _ in turns:
                async with self._http.post("/jobs", json=JOB) as response:
                    self.submitted.append((await response.json())["id"])
                if time.perf_counter() > began + seconds:
                    return

        await asyncio.gather(*(submitter() for _ in range(self._submitters)))
        return (len(self.submitted) - before) / (time.perf_counter() - began)

    async def read(self, routes: list[str], seconds: float, rate: int) -> list[float]:
        """Each read is timed from when it was due, so a stall delays every read that it covers."""

        async def timed(due: float) -> float:
            await asyncio.sleep(due - time.perf_counter())
            async with self._http.get(random.choice(routes)) as response:
                await response.read()
            return time.perf_counter() - due

        start = time.perf_counter() + 0.1
        return await asyncio.gather(*(timed(start + n / rate) for n in range(int(seconds * rate))))

    @asynccontextmanager
    async def streams(self, count: int) -> AsyncIterator[None]:
        """Keeps this many open on the head of the queue. At the end, cancels their jobs."""
        upcoming, followed, more = iter(self.submitted), set[str](), True

        async def follower() -> None:
            while more and (job_id := next(upcoming, None)):
                followed.add(job_id)
                async with self._http.get(f"/jobs/{job_id}/events") as response:
                    numbers = self.received[job_id] = []
                    async for line in response.content:
                        if line.startswith(b"id:"):
                            numbers.append(int(line[3:]))
                followed.remove(job_id)

        async with asyncio.TaskGroup() as group:
            followers = [group.create_task(follower()) for _ in range(count)]
            while len(self.received) < len(followers):
                await asyncio.sleep(0.05)
            yield
            more = False
            for job_id in list(followed):  # one that has just finished answers 409
                answer = await self._http.post(f"/jobs/{job_id}/cancel", raise_for_status=False)
                await answer.read()


async def _measure(
    api: Server, worker: Server, stored: list[str], options: argparse.Namespace
) -> Load:
    connector, seconds = aiohttp.TCPConnector(limit=0), options.seconds
    async with aiohttp.ClientSession(api.url, connector=connector, raise_for_status=True) as http:
        load = Load(http, options.submitters)
        filling = await load.submit(options.queued + options.streams)
        print(f"Filled the queue at {filling:.0f} submissions a second.\n")
        ids = load.submitted + random.sample(stored, min(len(stored), len(load.submitted)))
        routes = [f"/jobs/{id_}" for id_ in ids]
        print("| Milliseconds | Median | p99 | Worst |\n|---|---|---|---|")
        async with load.streams(options.streams):
            worker.start()
            while len(load.received) == options.streams:  # until it has finished a job
                await asyncio.sleep(0.05)
            _report("`GET /jobs/{id}`", await load.read(routes, seconds, READS_A_SECOND))
            _report("`GET /jobs`", await load.read(["/jobs"], seconds / 2, 4))
            rate, reads = await asyncio.gather(
                load.submit(seconds=seconds), load.read(routes, seconds, READS_A_SECOND)
            )
            _report("`GET /jobs/{id}`, while submitting flat out", reads)
            print(f"\nAccepted {rate:.0f} submissions a second, {options.submitters} at a time.")
    return load


def _check(database: sa.Engine, received: dict[str, list[int]]) -> int:
    """Returns how many streams did not get each of their job's events once and in order."""
    counts = read_all(database, sa.select(jobs.c.status, sa.func.count()).group_by("status"))
    print("Jobs at the end:", ", ".join(f"{count:,} {status}" for status, count in counts))
    query = sa.select(jobs.c.id, jobs.c.last_event).where(jobs.c.id.in_(received))
    totals = read_all(database, query)
    wrong = sum(received[id_] != list(range(1, last + 1)) for id_, last in totals)
    sent = sum(last for _, last in totals)
    print(f"{len(totals):,} streams carried {sent:,} events; {wrong} lost or repeated any.")
    return wrong


def _report(what: str, seconds: list[float]) -> None:
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    figures = " | ".join(f"{each * 1e3:.1f}" for each in (cuts[49], cuts[98], max(seconds)))
    print(f"| {what} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
