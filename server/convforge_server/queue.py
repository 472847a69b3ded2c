"""The durable queue, on DBOS: one queue for each type of worker, one workflow for each attempt."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NoReturn, get_args

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions

from convforge_server.bell import Bell
from convforge_server.records import MAX_PRIORITY, WorkerType
from convforge_server.store.database import is_postgres, read_all

# Queued workflows are found by these names, so changing one strands the jobs of older versions.
APPLICATION = "convforge"
APPLICATION_VERSION = "1"
WORKFLOW = "run_attempt"

POLL_SECONDS = 1.0  # behind the bell
# DBOS frees a worker's place a moment after the workflow returns, and does not say when.
NEXT_JOB_DELAYS = (0.001, 0.002, 0.004, *[0.008] * 5, 0.016, 0.032, 0.064, 0.256)
PURGE_BATCH = 1000

# One round trip for any number of workflows, where DBOS's client would take two for each.
_ENQUEUE = sa.text("""
    SELECT count(dbos.enqueue_workflow(
        workflow_name, queue_name, arguments,
        workflow_id => workflow_id, app_version => app_version, priority => priority,
        queue_partition_key => queue_partition_key, application_name => :application
    ))
    FROM json_to_recordset(CAST(:workflows AS json)) AS workflows(
        workflow_name text, queue_name text, arguments json[],
        workflow_id text, app_version text, priority int, queue_partition_key text
    )
""")


class Attempt(NamedTuple):
    id: str  # a job's or a dataset's
    number: int

    def __str__(self) -> str:
        return f"{self.id}:{self.number}"

    @classmethod
    def parse(cls, name: str) -> "Attempt":
        id_, number = name.split(":")
        return cls(id_, int(number))


class Entry(NamedTuple):
    attempt: Attempt
    worker_type: WorkerType
    owner: str
    priority: int = 0
    ahead: bool = False  # of the owner's other entries with that priority


class Queue:
    def __init__(self, database: sa.Engine, bell: Bell) -> None:
        self._database = database
        self._bell = bell
        self._client = DBOSClient(
            system_database_engine=database,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
            lazy=True,
        )
        # DBOS's client can neither use our transaction to cancel, nor list without a full scan.
        columns = ("workflow_uuid", "status", "queue_name", "executor_id", "completed_at")
        schema = "dbos" if is_postgres(database) else None
        self._entries = sa.table("workflow_status", *map(sa.column, columns), schema=schema)

    def prepare(self) -> None:
        """Creates or upgrades the queue's own tables."""
        DBOS.migrate(self._database.url.render_as_string(hide_password=False))
        for name in get_args(WorkerType):
            self._client.register_queue(
                name,
                worker_concurrency=1,
                partition_worker_concurrency=1,
                polling_interval_sec=POLL_SECONDS,
            )

    def add_all(self, transaction: sa.Connection, entries: Iterable[Entry]) -> None:
        """Call `wake` once the transaction has committed."""
        if is_postgres(self._database):
            listed = json.dumps([{**_options(each), "arguments": each.attempt} for each in entries])
            transaction.execute(_ENQUEUE, {"workflows": listed, "application": APPLICATION})
        else:
            alike = defaultdict(list)
            for entry in entries:
                alike[entry[1:]].append(entry)
            for first, *rest in alike.values():
                self._client.enqueue_in_transaction(transaction, _options(first), *first.attempt)
                if rest:
                    _copy(transaction, first.attempt, [entry.attempt for entry in rest])

    def wake(self, worker_type: WorkerType) -> None:
        self._bell.ring(worker_type, "job")

    def withdraw(self, transaction: sa.Connection, *attempts: Attempt) -> None:
        """Does nothing to one that a worker has taken."""
        entry = self._entries.c
        transaction.execute(
            sa.update(self._entries)
            .where(entry.workflow_uuid.in_([*map(str, attempts)]), entry.status == "ENQUEUED")
            .values(status="CANCELLED", completed_at=int(time.time() * 1000))
        )

    def taken(self) -> list[tuple[str, str, Attempt]]:
        """The attempts that are taken and not finished, each after its worker's id and type."""
        entry = self._entries.c
        pending = entry.status == sa.literal_column("'PENDING'")  # as in its partial index
        query = sa.select(entry.executor_id, entry.queue_name, entry.workflow_uuid).where(pending)
        rows = read_all(self._database, query)
        return [(worker, queue, Attempt.parse(name)) for worker, queue, name in rows]

    def purge(self) -> None:
        """Deletes the entries that have finished or were withdrawn."""
        entry = self._entries.c
        ended = sa.select(entry.workflow_uuid).where(entry.completed_at > 0).limit(PURGE_BATCH)
        while rows := read_all(self._database, ended):
            self._client.delete_workflows([row.workflow_uuid for row in rows])

    def forget(self, attempt: Attempt) -> None:
        self._client.delete_workflow(str(attempt))

    def consume(
        self,
        worker_type: WorkerType,
        worker_id: str,
        run: Callable[[Attempt], None],
        on_ready: Callable[[], None],
    ) -> NoReturn:
        """Makes this process a worker, until it is ended. It takes an attempt when `run` has
        returned from the one before."""
        busy, finished = threading.Event(), threading.Semaphore(0)

        def run_attempt(id_: str, number: int) -> None:
            busy.set()
            run(Attempt(id_, number))
            busy.clear()
            finished.release()

        def look_for_next_job() -> None:
            while finished.acquire():
                for delay in NEXT_JOB_DELAYS:
                    if busy.wait(delay):
                        break
                    DBOS.wake_queue(worker_type)

        DBOS(
            config={
                "name": APPLICATION,
                "application_version": APPLICATION_VERSION,
                "executor_id": worker_id,
                "system_database_url": self._database.url.render_as_string(hide_password=False),
                "system_database_engine": self._database,
                "serializer": DBOSPortableJSONSerializer(),
                "run_migrations": False,
                "use_listen_notify": False,  # for messages, which we do not send
                "log_level": "WARNING",
            }
        )
        DBOS.workflow(name=WORKFLOW)(run_attempt)
        DBOS.listen_queues([worker_type])
        with self._bell.listen(worker_type) as listener:
            DBOS.launch()
            threading.Thread(target=look_for_next_job, daemon=True).start()
            on_ready()
            while True:
                if not busy.is_set():
                    DBOS.wake_queue(worker_type)
                listener.take()


def _copy(transaction: sa.Connection, model: Attempt, attempts: Sequence[Attempt]) -> None:
    """Enqueues more like `model`, on SQLite. DBOS's client would take 0.4 ms for each."""
    serializer = DBOSPortableJSONSerializer()
    changes: dict[str, Callable[[Attempt], dict[str, object]]] = {
        "workflow_status": lambda _: {},
        "workflow_input": lambda attempt: {
            "inputs": serializer.serialize({"namedArgs": {}, "positionalArgs": list(attempt)})
        },
    }
    for name, changed in changes.items():
        read = sa.text(f"SELECT * FROM {name} WHERE workflow_uuid = :id")
        found = transaction.execute(read, {"id": str(model)}).one()._asdict()
        row = {column: value for column, value in found.items() if value is not None}
        copies = [row | changed(each) | {"workflow_uuid": str(each)} for each in attempts]
        transaction.execute(sa.insert(sa.table(name, *map(sa.column, row))), copies)


def _options(entry: Entry) -> EnqueueOptions:
    return {
        "workflow_name": WORKFLOW,
        "workflow_id": str(entry.attempt),
        "app_version": APPLICATION_VERSION,
        "queue_name": entry.worker_type,
        "queue_partition_key": entry.owner,
        "priority": 2 * (1 + MAX_PRIORITY - entry.priority) - entry.ahead,  # DBOS runs 1 first
    }
