"""Group commit: writes that arrive while one is under way share the next transaction."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Generic, TypeVar

from sqlalchemy.exc import DataError, IntegrityError

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class Batches(Generic[Item, Outcome]):
    def __init__(self, write_all: Callable[[Sequence[Item]], Sequence[Outcome]]) -> None:
        """`write_all` is one transaction, and returns an outcome for each item."""
        self._write_all = write_all
        self._waiting: SimpleQueue[tuple[Item, Future[Outcome]]] = SimpleQueue()
        self._writer = ThreadPoolExecutor(max_workers=1)

    def write(self, item: Item) -> Outcome:
        """Returns once it is committed. A write that is alone waits for no other."""
        outcome: Future[Outcome] = Future()
        self._waiting.put((item, outcome))
        self._writer.submit(self._write_waiting)
        return outcome.result()

    def _write_waiting(self) -> None:
        if batch := [self._waiting.get() for _ in range(self._waiting.qsize())]:
            self._write(batch)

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
            for (_, future), outcome in zip(batch, outcomes, strict=True):
                future.set_result(outcome)
