"""The durable queue, on DBOS: one queue for each job type, one workflow for each attempt."""

import threading
from collections.abc import Callable
from typing import NamedTuple, NoReturn, get_args

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions

from convforge_engine.devices import DeviceType
from convforge_server.bell import Bell
from convforge_server.records import MAX_PRIORITY

# Queued workflows are found by these names, so changing one strands the jobs of older versions.
APPLICATION = "convforge"
APPLICATION_VERSION = "1"
WORKFLOW = "run_attempt"

POLL_SECONDS = 1.0  # behind the bell
# DBOS frees a worker's place a moment after the workflow returns, and does not say when.
NEXT_JOB_DELAYS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.064, 0.256)


class Attempt(NamedTuple):
    job_id: str
    number: int

    def __str__(self) -> str:
        return f"{self.job_id}:{self.number}"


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

    def prepare(self) -> None:
        """Creates or upgrades the queue's own tables."""
        DBOS.migrate(self._database.url.render_as_string(hide_password=False))
        for name in get_args(DeviceType):
            self._client.register_queue(
                name,
                worker_concurrency=1,
                partition_worker_concurrency=1,
                polling_interval_sec=POLL_SECONDS,
            )

    def add(
        self,
        transaction: sa.Connection,
        attempt: Attempt,
        device_type: DeviceType,
        owner: str,
        priority: int,
    ) -> None:
        """Call `wake` once the transaction has committed."""
        options: EnqueueOptions = {
            "workflow_name": WORKFLOW,
            "workflow_id": str(attempt),
            "app_version": APPLICATION_VERSION,
            "queue_name": device_type,
            "queue_partition_key": owner,
            "priority": 1 + MAX_PRIORITY - priority,  # DBOS runs 1 first
        }
        self._client.enqueue_in_transaction(transaction, options, *attempt)

    def wake(self, device_type: DeviceType) -> None:
        self._bell.ring(device_type, "job")

    def taken_by(self, worker_id: str) -> list[Attempt]:
        """The attempts that a worker took and has not finished, whether or not it began them."""
        workflows = self._client.list_workflows(
            executor_id=worker_id, status="PENDING", load_input=False, load_output=False
        )
        names = [workflow.workflow_id.split(":") for workflow in workflows]
        return [Attempt(job_id, int(number)) for job_id, number in names]

    def forget(self, attempt: Attempt) -> None:
        self._client.delete_workflow(str(attempt))

    def consume(
        self,
        device_type: DeviceType,
        worker_id: str,
        run: Callable[[Attempt], None],
        on_ready: Callable[[], None],
    ) -> NoReturn:
        """Makes this process a worker, which runs one attempt at a time until it is ended."""
        busy, finished = threading.Event(), threading.Semaphore(0)

        def run_attempt(job_id: str, number: int) -> None:
            busy.set()
            run(Attempt(job_id, number))
            busy.clear()
            finished.release()

        def look_for_next_job() -> None:
            while finished.acquire():
                for delay in NEXT_JOB_DELAYS:
                    if busy.wait(delay):
                        break
                    DBOS.wake_queue(device_type)

        DBOS(
            config={
                "name": APPLICATION,
                "application_version": APPLICATION_VERSION,
                "executor_id": worker_id,
                "system_database_url": self._database.url.render_as_string(hide_password=False),
                "system_database_engine": self._database,
                "serializer": DBOSPortableJSONSerializer(),
                "run_migrations": False,
                "log_level": "WARNING",
            }
        )
        DBOS.workflow(name=WORKFLOW)(run_attempt)
        DBOS.listen_queues([device_type])
        with self._bell.listen(device_type) as listener:
            DBOS.launch()
            threading.Thread(target=look_for_next_job, daemon=True).start()
            on_ready()
            while True:
                DBOS.wake_queue(device_type)
                listener.take()
