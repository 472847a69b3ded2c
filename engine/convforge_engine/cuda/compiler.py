"""Compiles kernels with NVRTC, which needs no GPU."""

from cuda.bindings import nvrtc

from convforge_engine.cuda.cache import SOURCE_FOLDER, Cache
from convforge_engine.cuda.calls import checked

KERNEL_FOLDER = SOURCE_FOLDER / "kernels"
# Fast maths costs division and roots about one bit of fp32, far below what fp16 inputs carry.
OPTIONS = ("-std=c++20", "--minimal", "--use_fast_math")


def compile_kernel(
    name: str, source: str, architecture: str, *extra_options: str
) -> tuple[bytes, str]:
    """The machine code, and what the compiler had to say."""
    options = [f"-arch={architecture}", f"-I{KERNEL_FOLDER}", *OPTIONS]
    encoded = [option.encode() for option in (*extra_options, *options)]
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"constants.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        if status:
            raise RuntimeError(f"{name}.cu did not compile:\n{log.decode()}")
        code = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code), log.decode().strip("\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_code(name: str, source: str, architecture: str, cache: Cache) -> bytes:
    key = f"{nvrtc.nvrtcVersion()} {architecture} {source}"
    return cache.get(key, lambda: compile_kernel(name, source, architecture)[0])
