"""Finds and opens the hardware. CuPy is imported only when a GPU is asked for."""

from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from convforge_engine.backend import Device
from convforge_engine.errors import GpuUnusableError

DeviceType = Literal["gpu", "cpu"]


def usable_gpus() -> list[int]:
    """The indexes of GPUs to train on. With none, raises `GpuUnusableError`, which says why."""
    if not (find_spec("cupy") and find_spec("cuda") and find_spec("cuda.bindings")):
        raise GpuUnusableError(
            'CuPy is not installed. With an NVIDIA GPU, run pip install ".[server,cuda13]" '
            "(or cuda12, for a driver older than 580)."
        )
    from convforge_engine.cuda.probe import usable_gpus

    return usable_gpus()


def open_device(
    device_type: DeviceType, gpu_index: int = 0, cache_dir: Path | None = None
) -> Device:
    """`cache_dir` keeps compiled kernels for later processes."""
    if device_type == "cpu":
        from convforge_engine.cpu.device import Cpu

        return Cpu()
    usable_gpus()
    from convforge_engine.cuda.device import Gpu

    return Gpu(gpu_index, cache_dir)
