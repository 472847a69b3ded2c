"""Works through image files on every core, in order, with only a few results waiting at a time."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from convforge_engine.data.members import Member
from convforge_engine.data.readers.examples import ImageFile
from convforge_engine.data.upload import Stage, Upload, UploadError

T = TypeVar("T")

TASK_BYTES = 2**23
MAX_PROCESSES = 16
SMALL_FILES, SMALL_BYTES = 2000, 2**23  # done before processes would have started


class Pool:
    def __init__(self, files: list[ImageFile], upload: Upload) -> None:
        from joblib import cpu_count  # heeds a container's share of the cores

        self._upload = upload
        self._workers = min(cpu_count(), MAX_PROCESSES)
        self._executor: Executor
        if len(files) <= SMALL_FILES and sum(file.member.size for file in files) <= SMALL_BYTES:
            self._executor = ThreadPoolExecutor(1)
        else:
            context = multiprocessing.get_context("spawn")
            self._executor = ProcessPoolExecutor(self._workers, context, _follow_parent)

    def run(
        self, work: Callable[[list[Member]], T], files: list[ImageFile], most: int, stage: Stage
    ) -> Iterator[tuple[list[ImageFile], T]]:
        """Each task of at most `most` files, with its result."""
        tasks = deque(_tasks(files, most))
        running: deque[tuple[list[ImageFile], Future[T]]] = deque()
        done = 0
        try:
            while tasks or running:
                while tasks and len(running) < 3 * self._workers:
                    task = tasks.popleft()
                    members = [file.member for file in task]
                    running.append((task, self._executor.submit(work, members)))
                task, future = running.popleft()
                yield task, future.result()
                done += len(task)
                self._upload.progress(stage, done, len(files))
        except BrokenProcessPool as error:
            raise UploadError(
                f"A decoder died at or soon after {files[done].member.name}: the server is short "
                "of memory, or an image there is badly damaged."
            ) from error

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


def _tasks(files: list[ImageFile], most: int) -> Iterator[list[ImageFile]]:
    start = size = 0
    for end, file in enumerate(files, 1):
        size += file.member.size
        if end - start == most or size >= TASK_BYTES or end == len(files):
            yield files[start:end]
            start, size = end, 0


def _follow_parent() -> None:
    """Leaves Ctrl-C to the parent, and exits when it does, even if it was killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
