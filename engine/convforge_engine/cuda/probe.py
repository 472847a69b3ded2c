"""Asks the driver which GPUs the kernels can run on, without creating a context on any."""

from cuda.bindings import driver, nvrtc

from convforge_engine.cuda.calls import checked
from convforge_engine.errors import GpuFaultError, GpuUnusableError

OLDEST_CAPABILITY = 75


def usable_gpus() -> list[int]:
    try:
        checked(driver.cuInit(0))
    except RuntimeError as error:
        raise GpuUnusableError("No NVIDIA driver is installed.") from error
    except GpuFaultError as error:
        raise GpuUnusableError(f"The NVIDIA driver offers no GPU. {error}") from error
    driver_major = checked(driver.cuDriverGetVersion()) // 1000
    _, compiler_major, _ = nvrtc.nvrtcVersion()
    if driver_major < compiler_major:
        raise GpuUnusableError(
            f"The NVIDIA driver supports CUDA {driver_major}, but the cuda{compiler_major} extra "
            "is installed. Update the driver, or install the extra that fits it."
        )
    indexes = range(checked(driver.cuDeviceGetCount()))
    if usable := [index for index in indexes if capability(index) >= OLDEST_CAPABILITY]:
        return usable
    raise GpuUnusableError("The GPU is too old: compute capability 7.5 (Turing) is the least.")


def capability(index: int) -> int:
    """Such as 90 for compute capability 9.0."""
    major = attribute(index, "COMPUTE_CAPABILITY_MAJOR")
    return 10 * major + attribute(index, "COMPUTE_CAPABILITY_MINOR")


def attribute(index: int, name: str) -> int:
    key = driver.CUdevice_attribute[f"CU_DEVICE_ATTRIBUTE_{name}"]
    return int(checked(driver.cuDeviceGetAttribute(key, checked(driver.cuDeviceGet(index)))))
