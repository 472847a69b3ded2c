"""What an exception means for the work that raised it, and for the worker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy.exc import DBAPIError

from convforge_engine.errors import EngineError, GpuFaultError, OutOfMemoryError
from convforge_server.logs import LOG_FILE
from convforge_server.queue import Attempt
from convforge_server.records import Failure


class SharedFaultError(Exception):
    """The GPU failed under several jobs, and which of them caused it is unknown."""


@contextmanager
def recording_failure(attempt: Attempt, fail: Callable[[Attempt, Failure], None]) -> Iterator[None]:
    """Lets through only the exceptions after which the process must be replaced."""
    try:
        yield
    except (DBAPIError, SharedFaultError):
        raise  # not the work's fault: it is requeued once this worker has gone
    except Exception as error:
        fail(attempt, _failure(error))
        expected = isinstance(error, EngineError | MemoryError | OSError)
        if isinstance(error, GpuFaultError) or not expected:
            raise


def _failure(error: Exception) -> Failure:
    match error:
        case EngineError():
            return Failure(code=error.code, message=str(error))
        case MemoryError():
            message = "The worker ran out of memory. Use a smaller dataset or network."
            return Failure(code=OutOfMemoryError.code, message=message)
        case OSError():
            message = (
                f"The server could not use its storage: {error}. Check that it has free space."
            )
            return Failure(code="storage_failed", message=message)
    message = f"convforge failed with {error!r}. See {LOG_FILE} in the server's data folder."
    return Failure(code="internal_error", message=message)
