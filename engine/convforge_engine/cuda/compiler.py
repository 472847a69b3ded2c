"""Compiles kernels with NVRTC, which needs no GPU."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from cuda.bindings import nvrtc

from convforge_engine.cuda.cache import SOURCE_FOLDER, Cache
from convforge_engine.cuda.calls import checked
from convforge_engine.cuda.kernel import Kernel

KERNEL_FOLDER = SOURCE_FOLDER / "kernels"
# Fast maths costs division and roots about one bit of fp32, far below what fp16 inputs carry.
OPTIONS = ("-std=c++20", "--minimal", "--use_fast_math")


def compile_kernel(kernel: Kernel, architecture: str, *extra_options: str) -> tuple[bytes, str]:
    """The machine code, and what the compiler had to say."""
    options = [f"-arch={architecture}", f"-I{KERNEL_FOLDER}", *OPTIONS]
    encoded = [option.encode() for option in (*extra_options, *options)]
    program = checked(nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"constants.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        if status:
            raise RuntimeError(f"{kernel.name}.cu did not compile:\n{log.decode()}")
        code = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code), log.decode().strip("\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_all(kernels: Iterable[Kernel], architecture: str, cache: Cache) -> list[bytes]:
    def compile_one(kernel: Kernel) -> bytes:
        key = f"{nvrtc.nvrtcVersion()} {architecture} {kernel.source}"
        return cache.get(key, lambda: compile_kernel(kernel, architecture)[0])

    with ThreadPoolExecutor() as pool:
        return list(pool.map(compile_one, kernels))
