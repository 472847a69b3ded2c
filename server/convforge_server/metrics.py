"""Prometheus metrics: this process's requests, and the whole installation's state."""

import time
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, get_args

import sqlalchemy as sa
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from convforge_engine.devices import DeviceType
from convforge_server.problems import DATABASE_ERRORS
from convforge_server.records import Status, WorkerStatus, WorkerType
from convforge_server.services import Services
from convforge_server.store.database import read_all
from convforge_server.store.tables import datasets, jobs

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
METHODS = {"GET", "POST", "DELETE"}

_JOBS = sa.select(jobs.c.type, jobs.c.status, sa.func.count(), sa.func.min(jobs.c.queued_at))
_JOBS = _JOBS.group_by(jobs.c.status, jobs.c.owner, jobs.c.type)  # the order of an index
_DATASETS = sa.select(datasets.c.status, sa.func.count()).group_by(datasets.c.status)
_BYTES = {"jobs": jobs.c.stored_bytes, "datasets": datasets.c.stored_bytes}


class Metrics(Collector):
    def __init__(self, services: Services) -> None:
        self._services = services
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._requests = Histogram(
            "convforge_http_request_duration_seconds",
            "Until the response begins.",
            ["method", "route", "status"],
            buckets=BUCKETS,
            registry=self._registry,
        )

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def timed(self, app: ASGIApp) -> ASGIApp:
        """Middleware. Its labels hold none of a user's text, so their number stays small."""

        async def timed_app(scope: Scope, receive: Receive, send: Send) -> None:
            start = time.perf_counter()

            async def timed_send(message: Message) -> None:
                if message["type"] == "http.response.start":
                    method = scope["method"] if scope["method"] in METHODS else "other"
                    route = getattr(scope.get("route"), "path", "none")
                    seconds = time.perf_counter() - start
                    self._requests.labels(method, route, message["status"]).observe(seconds)
                await send(message)

            await app(scope, receive, timed_send)

        return timed_app

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            state = [*self._jobs(), *self._workers(), *self._stored()]
        except DATABASE_ERRORS:
            state = []
        yield _gauge("database_up", "1 if the database answers.", [], {(): bool(state)})
        yield from state

    def _jobs(self) -> Iterator[GaugeMetricFamily]:
        counts = dict.fromkeys(product(get_args(DeviceType), get_args(Status)), 0)
        waits = dict.fromkeys(product(get_args(DeviceType)), 0.0)
        for device_type, status, count, earliest in read_all(self._services.database, _JOBS):
            counts[device_type, status] += count
            if status == "queued":
                waits[device_type,] = max(waits[device_type,], time.time() - earliest)
        yield _gauge("jobs", "Stored jobs.", ["type", "status"], counts)
        yield _gauge("queue_wait_seconds", "Of the job queued longest.", ["type"], waits)

    def _workers(self) -> Iterator[GaugeMetricFamily]:
        counts = dict.fromkeys(product(get_args(WorkerType), get_args(WorkerStatus)), 0)
        for worker in self._services.workers.all():
            counts[worker.type, worker.status] += 1
        yield _gauge("workers", "Live workers.", ["type", "status"], counts)

    def _stored(self) -> Iterator[GaugeMetricFamily]:
        database = self._services.database
        counts = dict.fromkeys(product(("processing", "ready", "failed")), 0)
        counts |= {(status,): count for status, count in read_all(database, _DATASETS)}
        yield _gauge("datasets", "Uploaded datasets.", ["status"], counts)
        sizes = {
            (kind,): read_all(database, sa.select(sa.func.sum(column)))[0][0] or 0
            for kind, column in _BYTES.items()
        }
        yield _gauge("stored_bytes", "As counted against users' limits.", ["kind"], sizes)


def _gauge(
    name: str, meaning: str, labels: list[str], values: Mapping[Any, float]
) -> GaugeMetricFamily:
    """`values` is by tuples of the labels' values."""
    gauge = GaugeMetricFamily(f"convforge_{name}", meaning, labels=labels)
    for label_values, value in values.items():
        gauge.add_metric(label_values, float(value))
    return gauge
