"""Group commit: writes that arrive together share a transaction."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from sqlalchemy.exc import DataError, IntegrityError

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

GATHER_SECONDS = 0.01  # from one batch's end, for its crowd to come back


class Batches(Generic[Item, Outcome]):
    def __init__(self, write_all: Callable[[Sequence[Item]], Sequence[Outcome]]) -> None:
        """`write_all` is one transaction, and returns an outcome for each item."""
        self._write_all = write_all
        self._waiting: SimpleQueue[tuple[Item, Future[Outcome]]] = SimpleQueue()
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._crowd = 0  # the writes under way as the last batch ended
        self._gather_until = 0.0

    def write(self, item: Item) -> Outcome:
        """Returns once it is committed. A writer that is alone waits for no other."""
        outcome: Future[Outcome] = Future()
        self._waiting.put((item, outcome))
        self._writer.submit(self._write_waiting)
        return outcome.result()

    def _write_waiting(self) -> None:
        if batch := self._gather():
            self._write(batch)

    def _gather(self) -> list[tuple[Item, Future[Outcome]]]:
        """Without the wait, busy clients settle into two groups that take turns, and a transaction
        costs several times what one more item in it does."""
        batch: list[tuple[Item, Future[Outcome]]] = []
        with suppress(Empty):
            while len(batch) < self._crowd:
                seconds = max(self._gather_until - time.monotonic(), 0)
                batch.append(self._waiting.get(timeout=seconds))
        return batch + [self._waiting.get() for _ in range(self._waiting.qsize())]

    def _write(self, batch: list[tuple[Item, Future[Outcome]]]) -> None:
        try:
            outcomes = self._write_all([item for item, _ in batch])
        except Exception as error:
            one_is_to_blame = isinstance(error, IntegrityError | DataError) and len(batch) > 1
            for item, future in batch:
                if one_is_to_blame:
                    self._write([(item, future)])
                else:
                    future.set_exception(error)
        else:
            self._crowd = len(batch) + self._waiting.qsize()
            self._gather_until = time.monotonic() + GATHER_SECONDS
            for (_, future), outcome in zip(batch, outcomes, strict=True):
                future.set_result(outcome)
