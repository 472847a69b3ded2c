"""Processes that share out a job's work over one block of shared memory.

Threads would not do: a step makes hundreds of short NumPy calls, and beyond two cores they spend
more time waiting for Python's lock than computing.
"""

import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, Generic, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

Bench = TypeVar("Bench")
Outcome = TypeVar("Outcome")


class Crew:
    """The caller and up to `size - 1` helpers, which start when first needed and outlast jobs."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.helpers: list[_Helper] = []
        weakref.finalize(self, _dismiss, self.helpers)
        _keep_freed_memory()

    @contextmanager
    def job(
        self, set_up: Callable[[mmap.mmap], Bench], shared_bytes: int, pieces: int
    ) -> Iterator["Job[Bench]"]:
        """Each member makes its own bench from the shared memory. `pieces` caps the members."""
        count = min(self.size, pieces) - 1
        if any(helper.process.poll() is not None for helper in self.helpers):
            _dismiss(self.helpers)
        with _memory_file() as file:
            file.truncate(shared_bytes)
            with _dismissing_on_failure(self.helpers):
                self.helpers += [_Helper() for _ in range(count - len(self.helpers))]
                for helper in self.helpers[:count]:
                    helper.pipe.send(set_up)
                    send_handle(helper.pipe, file.fileno(), helper.process.pid)
                for helper in self.helpers[:count]:
                    helper.pipe.recv()
            bench = set_up(mmap.mmap(file.fileno(), 0))
        try:
            # BLAS's own threads would compete with the crew, and make sums depend on their number.
            with threadpool_limits(1, "blas"):
                yield Job(bench, self.helpers, count)
        finally:
            with _dismissing_on_failure(self.helpers):
                for helper in self.helpers[:count]:
                    helper.pipe.send(None)


class Job(Generic[Bench]):
    def __init__(self, bench: Bench, helpers: list["_Helper"], count: int) -> None:
        self.bench = bench
        self._helpers = helpers
        self._count = count

    def map(self, work: Callable[..., Outcome], pieces: Sequence[tuple[Any, ...]]) -> list[Outcome]:
        """`work(bench, *piece)` for each piece, in order.

        Among equally many pieces, the same place always falls to the same member.
        """
        helpers = self._helpers[: min(self._count, len(pieces) - 1)]
        members = 1 + len(helpers)
        with _dismissing_on_failure(self._helpers):
            for rank, helper in enumerate(helpers, start=1):
                helper.pipe.send((work, pieces[rank::members]))
            shares = [_work_through(self.bench, work, pieces[::members])]
            for helper in helpers:
                shares.append(helper.pipe.recv())
                if isinstance(shares[-1], Exception):
                    raise shares[-1]
        return [shares[index % members][index // members] for index in range(len(pieces))]


class _Helper:
    def __init__(self) -> None:
        near, far = socket.socketpair()
        with far:
            command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve()"]
            settings = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            self.process = subprocess.Popen(command, stdin=far.fileno(), env=settings)
        self.pipe = Connection(near.detach())


def serve() -> None:
    """A helper's life. It ends when its pipe closes, however the parent ends, and no sooner."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _keep_freed_memory()
    pipe = Connection(sys.stdin.fileno())
    try:
        with threadpool_limits(1, "blas"):
            while True:
                _serve_job(pipe)
    except (EOFError, ConnectionError):
        return


def _serve_job(pipe: Connection) -> None:
    set_up = pipe.recv()
    with os.fdopen(recv_handle(pipe), "r+b") as file:
        bench = set_up(mmap.mmap(file.fileno(), 0))
    pipe.send(None)
    while order := pipe.recv():
        try:
            pipe.send(_work_through(bench, *order))
        except Exception as error:
            pipe.send(error)


def _work_through(
    bench: Any, work: Callable[..., Outcome], pieces: Sequence[tuple[Any, ...]]
) -> list[Outcome]:
    with np.errstate(all="ignore"):  # divergence shows in the loss
        return [work(bench, *piece) for piece in pieces]


@contextmanager
def _dismissing_on_failure(helpers: list[_Helper]) -> Iterator[None]:
    """After a failure, answers may be left in the pipes, so the next job gets new helpers."""
    try:
        yield
    except BaseException as error:
        _dismiss(helpers)
        if isinstance(error, EOFError | ConnectionError):
            raise MemoryError("A helper was killed, most likely for lack of memory.") from error
        raise


def _dismiss(helpers: list[_Helper]) -> None:
    while helpers:
        helper = helpers.pop()
        helper.pipe.close()
        helper.process.kill()
        helper.process.wait()


def _memory_file() -> Any:
    """Nameless, so nothing is left behind, and outside /dev/shm, which containers keep small."""
    if sys.platform == "linux":
        return os.fdopen(os.memfd_create("convforge"), "r+b")
    return tempfile.TemporaryFile()


def _keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it keeps that much for reuse. Otherwise it hands
    each chunk's arrays back to the system, and the page faults slow a step by a sixth."""
    np.empty(30 * 2**20, np.uint8)
