"""Why a request is refused, or the server cannot start or go on."""

from typing import ClassVar


def cause(error: BaseException | None) -> str:
    """In one line. Of a database's error, the driver's words without the statement that failed."""
    return str(getattr(error, "orig", None) or error).partition("\n")[0] or "no answer"


class StartupError(Exception):
    """Its message tells the operator what to change."""


class RefusalError(Exception):
    """Becomes a problem response. `field` is a path into the request, such as `model.2`."""

    status: ClassVar[int]

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.field = field


class BadRequestError(RefusalError):
    status = 400


class NotFoundError(RefusalError):
    status = 404


class ConflictError(RefusalError):
    status = 409


class InvalidError(RefusalError):
    status = 422


class StalledError(RefusalError):
    status = 408


class TooLargeError(RefusalError):
    status = 413


class UnauthorizedError(RefusalError):
    status = 401


class ForbiddenError(RefusalError):
    status = 403


class QuotaError(RefusalError):
    status = 429
