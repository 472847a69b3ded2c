"""A worker's room for jobs: a few small ones side by side, or any one alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from convforge_server.queue import Attempt


class Places:
    def __init__(self, count: int) -> None:
        self.count = count
        self._changed = threading.Condition()
        self._sharing: set[Attempt] = set()
        self._alone: list[Attempt] = []  # the first runs once none shares; the rest wait for it

    def take(self, attempt: Attempt, *, alone: bool) -> None:
        """Waits for its turn. A job that shares may ask again, to go on alone."""
        with self._changed:
            if alone:
                self._sharing.discard(attempt)
                self._alone.append(attempt)
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._sharing and self._alone[0] == attempt)
            else:
                self._changed.wait_for(self._has_room)
                self._sharing.add(attempt)

    def leave(self, attempt: Attempt) -> None:
        with self._changed:
            self._sharing.discard(attempt)
            self._alone = [other for other in self._alone if other != attempt]
            self._changed.notify_all()

    @contextmanager
    def shared(self, attempt: Attempt) -> Iterator[None]:
        self.take(attempt, alone=False)
        try:
            yield
        finally:
            self.leave(attempt)

    def wait_until_empty(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._sharing and not self._alone, seconds)

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(self._has_room)

    def _has_room(self) -> bool:
        return not self._alone and len(self._sharing) < self.count
