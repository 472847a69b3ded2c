"""A GPU, driven through CuPy. CuPy has no overlapped launch, so the driver's own is used."""

import array as packed
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import cupy
import numpy as np
from cuda.bindings import driver

from convforge_engine.cuda.cache import Cache
from convforge_engine.cuda.calls import checked
from convforge_engine.cuda.compiler import compile_all
from convforge_engine.cuda.kernel import Block, Kernel
from convforge_engine.cuda.probe import target_of
from convforge_engine.cuda.runtime import Call
from convforge_engine.cuda.tiler import Tiler
from convforge_engine.cuda.trainer import Trainer
from convforge_engine.data.dataset import Dataset
from convforge_engine.errors import GpuFaultError
from convforge_engine.network import Network
from convforge_engine.spec import TrainingSpec

runtime = cupy.cuda.runtime


class Gpu:
    """Keeps compiled kernels, and a copy of each dataset for as long as the host keeps its own."""

    def __init__(
        self, index: int = 0, cache_dir: Path | None = None, oldest_path: bool = False
    ) -> None:
        self.index = index
        self.target = target_of(index).oldest_path() if oldest_path else target_of(index)
        self.name: str = runtime.getDeviceProperties(index)["name"].decode()
        self.cache = Cache(cache_dir)
        self.residents: dict[int, cupy.cuda.Memory] = {}  # by the id of the host's array
        with _cuda_errors(), cupy.cuda.Device(index):
            runtime.free(0)  # creates the context now, rather than in the first job

    @contextmanager
    def open(self, network: Network, spec: TrainingSpec, dataset: Dataset) -> Iterator[Trainer]:
        with self.job() as job:
            yield Trainer(job, Tiler(self.target, self.cache), network, spec, dataset)

    @contextmanager
    def job(self) -> Iterator["GpuJob"]:
        with _cuda_errors(), cupy.cuda.Device(self.index):
            job = GpuJob(self)
            try:
                yield job
            finally:
                job.close()


@contextmanager
def _cuda_errors() -> Iterator[None]:
    try:
        yield
    except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
        if error.status == int(driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY):  # the same in both
            raise MemoryError from error
        raise GpuFaultError(f"CUDA reported {error}.") from error


class GpuJob:
    """The `Runtime` of one job."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._memory: list[cupy.cuda.Memory] = []
        self._functions: dict[str, cupy.cuda.Function] = {}  # by source
        self._config = cache(partial(_launch_config, self._stream.ptr))

    def close(self) -> None:
        self._stream.synchronize()
        self._memory.clear()
        self._functions.clear()

    def load(self, kernels: Collection[Kernel]) -> None:
        codes = compile_all(kernels, self._gpu.target.architecture, self._gpu.cache)
        for kernel, code in zip(kernels, codes, strict=True):
            module = cupy.cuda.Module()
            module.load(code)
            function = self._functions[kernel.source] = module.get_function(kernel.name)
            # Kernels can overlap only if they split the multiprocessor's cache alike.
            for name, value in (
                ("MAX_DYNAMIC_SHARED_SIZE_BYTES", self._gpu.target.shared_bytes),
                ("PREFERRED_SHARED_MEMORY_CARVEOUT", 100),
            ):
                key = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                checked(driver.cuFuncSetAttribute(function.ptr, key, value))

    def allocate(self, size: int) -> int:
        try:
            with _cuda_errors():
                memory = cupy.cuda.Memory(size)
        except MemoryError:
            self._gpu.residents.clear()  # frees the datasets that no running job holds
            memory = cupy.cuda.Memory(size)
        self._memory.append(memory)
        runtime.memsetAsync(memory.ptr, 0, size, self._stream.ptr)
        return int(memory.ptr)

    def resident(self, array: np.ndarray) -> int:
        residents = self._gpu.residents
        if id(array) in residents:
            self._memory.append(residents[id(array)])
        else:
            self.upload(self.allocate(array.nbytes), array)
            self._stream.synchronize()
            residents[id(array)] = self._memory[-1]
            weakref.finalize(array, residents.pop, id(array), None).atexit = False
        return int(self._memory[-1].ptr)

    def upload(self, address: int, array: np.ndarray) -> None:
        # The array is pageable, so CUDA has taken its own copy by the time this returns.
        array = np.ascontiguousarray(array)
        self._copy(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice)

    def download(self, address: int, into: np.ndarray) -> None:
        self._copy(into.ctypes.data, address, into.nbytes, runtime.memcpyDeviceToHost)
        self._stream.synchronize()

    def record(self, calls: Sequence[Call]) -> Callable[[], None]:
        self._stream.begin_capture(runtime.streamCaptureModeThreadLocal)
        try:
            for index, call in enumerate(calls):
                self._launch(call, overlaps=index > 1 and self._gpu.target.overlaps_kernels)
        finally:
            graph = self._stream.end_capture()
        graph.upload(self._stream)
        return lambda: graph.launch(self._stream)

    def stopwatch(self, work: Callable[[], None]) -> Callable[[], float]:
        start = self._stream.record(cupy.cuda.Event())
        work()
        stop = self._stream.record(cupy.cuda.Event())

        def read() -> float:
            stop.synchronize()
            return float(cupy.cuda.get_elapsed_time(start, stop)) / 1000

        return read

    def _copy(self, target: int, source: int, size: int, direction: int) -> None:
        runtime.memcpyAsync(target, source, size, direction, self._stream.ptr)

    def _launch(self, call: Call, overlaps: bool) -> None:
        config = self._config(call.kernel.block, overlaps)
        function = self._functions[call.kernel.source].ptr
        # The addresses lie side by side, so a kernel may take them one by one or as a struct.
        values = packed.array("Q", call.addresses)
        first, count = values.buffer_info()
        pointers = packed.array("Q", range(first, first + 8 * count, 8))
        checked(driver.cuLaunchKernelEx(config, function, pointers.buffer_info()[0], 0))


def _launch_config(stream: int, block: Block, overlaps: bool) -> driver.CUlaunchConfig:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = block.count_x, block.count_y, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = block.threads, 1, 1
    config.sharedMemBytes = max(block.shared_bytes, block.reserved_bytes)
    config.hStream = driver.CUstream(stream)
    if overlaps:
        overlap = driver.CUlaunchAttribute()
        overlap.id = (
            driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [overlap], 1
    return config
