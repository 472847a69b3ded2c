"""Failures a user can act on. Each has a stable code and a message that says what to do."""

from typing import ClassVar


class EngineError(Exception):
    code: ClassVar[str]


class InvalidSpecError(EngineError):
    """The spec cannot be trained on this dataset. `field` is a path such as `model.2`."""

    code = "invalid_spec"

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class DatasetError(EngineError):
    code = "dataset_unavailable"


class InvalidModelError(EngineError):
    code = "invalid_model"


class DivergedError(EngineError):
    code = "diverged"


class OutOfMemoryError(EngineError):
    code = "out_of_memory"


class GpuUnusableError(EngineError):
    """There is no GPU to train on: the driver, the card's age or a missing extra is the cause."""

    code = "gpu_unusable"


class GpuFaultError(EngineError):
    """CUDA failed in a way that may poison this process, which must be replaced."""

    code = "gpu_fault"
