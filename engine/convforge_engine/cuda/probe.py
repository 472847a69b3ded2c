"""Asks the driver which GPUs the kernels can run on, without creating a context on any."""

from cuda.bindings import driver, nvrtc

from convforge_engine.cuda.calls import checked
from convforge_engine.cuda.target import Target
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
    if usable := [index for index in indexes if target_of(index).capability >= OLDEST_CAPABILITY]:
        return usable
    raise GpuUnusableError("The GPU is too old: compute capability 7.5 (Turing) is the least.")


def target_of(index: int) -> Target:
    checked(driver.cuInit(0))

    def attribute(name: str) -> int:
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver.cuDeviceGetAttribute(key, checked(driver.cuDeviceGet(index)))))

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    return Target(
        architecture="sm_90a" if capability == 90 else f"sm_{capability}",
        capability=capability,
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )
