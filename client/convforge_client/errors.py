"""Everything the client raises. Each message says what to do."""


class ConvforgeError(Exception):
    pass


class UnreachableError(ConvforgeError):
    """No convforge server answers at the URL."""


class ApiError(ConvforgeError):
    """The server refused a request. `fields` are the parts of it at fault."""

    def __init__(self, message: str, status: int, code: str, fields: list[str]) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.fields = fields


class UnavailableError(ApiError, UnreachableError):
    """The server answers, but has lost its database for now."""


class JobFailedError(ConvforgeError):
    """A job ended without a result. `code` is its error's code, or `cancelled`."""

    def __init__(self, message: str, job_id: str, code: str) -> None:
        super().__init__(message)
        self.job_id = job_id
        self.code = code


class SweepFailedError(ConvforgeError):
    """A sweep was cancelled, or every run failed. `code` is `cancelled`, or the first error's."""

    def __init__(self, message: str, sweep_id: str, code: str) -> None:
        super().__init__(message)
        self.sweep_id = sweep_id
        self.code = code


class UploadFailedError(ConvforgeError):
    """The files make no dataset, or are past a limit."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code
