"""Turns the status codes of `cuda.bindings` into exceptions."""

from typing import Any

from convforge_engine.errors import GpuFaultError


def checked(returned: tuple[Any, ...]) -> Any:
    """The value of a driver or NVRTC call, if it has one."""
    status, *values = returned
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise MemoryError
    if status:
        raise GpuFaultError(f"CUDA reported {status.name}.")
    return values[0] if values else None
