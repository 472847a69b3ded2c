"""Waits out a database or file store that is away, so that work under way is not lost."""

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import tenacity
from sqlalchemy.exc import DBAPIError, OperationalError

from convforge_server.errors import cause

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

STORAGE_WAIT_SECONDS = 60.0  # for a file store that is full or away
_PAUSES = tenacity.wait_exponential(multiplier=0.05, max=1)


def _is_database_outage(error: BaseException) -> bool:
    lost = isinstance(error, DBAPIError) and error.connection_invalidated
    return lost or isinstance(error, OperationalError)


def _is_storage_outage(error: BaseException) -> bool:
    return isinstance(error, OSError) and not isinstance(error, FileNotFoundError)


def _warn_once(state: tenacity.RetryCallState) -> None:
    if state.attempt_number == 1 and state.outcome:
        log.warning("waiting to try again after: %s", cause(state.outcome.exception()))


class Patience:
    """`alive` is called at each try, since waiting is no hang."""

    def __init__(self, alive: Callable[[], None] = lambda: None) -> None:
        self._storage = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_storage_outage),
            wait=_PAUSES,
            after=lambda _: alive(),
            before_sleep=_warn_once,
            reraise=True,
        )
        self._database = self._storage.copy(retry=tenacity.retry_if_exception(_is_database_outage))

    def database(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For as long as it takes. `call` must be safe to repeat."""
        return self._database(call, *args, **kwargs)

    def storage(self, call: Callable[[], T], seconds: float = STORAGE_WAIT_SECONDS) -> T:
        return self._storage.copy(stop=tenacity.stop_after_delay(seconds))(call)
