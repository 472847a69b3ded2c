"""Why a request is refused, or the server cannot start."""

from typing import ClassVar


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
