"""A GPU, driven through CuPy. CuPy has no overlapped launch, so the driver's own is used."""

import array as packed
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TypeVar

import cupy
import numpy as np
from cuda.bindings import driver

from convforge_engine.cuda.cache import Cache
from convforge_engine.cuda.calls import checked
from convforge_engine.cuda.compiler import cached_code
from convforge_engine.cuda.footprint import bytes_needed
from convforge_engine.cuda.kernel import Block, Kernel
from convforge_engine.cuda.probe import target_of
from convforge_engine.cuda.runtime import Call
from convforge_engine.cuda.tiler import Tiler
from convforge_engine.cuda.trainer import Trainer
from convforge_engine.data.dataset import Dataset
from convforge_engine.errors import GpuFaultError
from convforge_engine.memory import check_fits
from convforge_engine.network import Network
from convforge_engine.spec import TrainingSpec

runtime = cupy.cuda.runtime
T = TypeVar("T")


KEPT_KERNELS = 512
IDLE_SECONDS = 1.0  # after a job, until what it freed goes back to other programs
KEPT_MEMORY_SHARE = 16  # up to this part of the GPU's memory stays reserved for the next job


class Gpu:
    """Keeps loaded kernels, and a copy of each dataset for as long as the host keeps its own.

    Several threads may each run a job. Memory comes from a pool, since plainly freeing it, like
    unloading a kernel, would wait for every job.
    """

    def __init__(
        self, index: int = 0, cache_dir: Path | None = None, oldest_path: bool = False
    ) -> None:
        self.index = index
        self.target = target_of(index).oldest_path() if oldest_path else target_of(index)
        self.name: str = runtime.getDeviceProperties(index)["name"].decode()
        self.cache = Cache(cache_dir)
        self.residents: dict[int, cupy.cuda.Memory] = {}  # by the id of the host's array
        self.jobs: set[GpuJob] = set()
        self._release: threading.Timer | None = None
        # One for each core, so that kernels are ready in the order in which they were asked for.
        compilers = ThreadPoolExecutor(os.cpu_count(), "compiler")
        self.function = partial(compilers.submit, lru_cache(KEPT_KERNELS)(self._load))
        self.uploading = threading.Lock()  # jobs that start together share one copy
        with _cuda_errors(), cupy.cuda.Device(index):
            _, total = runtime.memGetInfo()  # creates the context now, not in the first job
            self._pool = runtime.deviceGetDefaultMemPool(index)
            kept = total // KEPT_MEMORY_SHARE
            runtime.memPoolSetAttribute(self._pool, runtime.cudaMemPoolAttrReleaseThreshold, kept)

    @contextmanager
    def open(self, network: Network, spec: TrainingSpec, dataset: Dataset) -> Iterator[Trainer]:
        with self.job() as job:
            needed = partial(bytes_needed, spec, dataset)
            check_fits(network, spec.batch_size, needed, self._available_bytes(), self.name)
            yield Trainer(job, Tiler(self.target, self.cache), network, spec, dataset)

    def _available_bytes(self) -> int:
        """Datasets count, since the job's own is among its needs and the others can go."""
        reserved = runtime.memPoolGetAttribute(
            self._pool, runtime.cudaMemPoolAttrReservedMemCurrent
        )
        used = runtime.memPoolGetAttribute(self._pool, runtime.cudaMemPoolAttrUsedMemCurrent)
        datasets = sum(memory.size for memory in list(self.residents.values()))
        return int(runtime.memGetInfo()[0] + reserved - used + datasets)

    def make_room(self) -> None:
        """Frees what no running job holds."""
        self.residents.clear()
        self._trim()

    def _trim(self) -> None:
        with cupy.cuda.Device(self.index):
            runtime.memPoolTrimTo(self._pool, 0)

    def _load(self, name: str, source: str) -> cupy.cuda.Function:
        code = cached_code(name, source, self.target.architecture, self.cache)
        with cupy.cuda.Device(self.index):
            runtime.free(0)  # gives this thread the context
            module = cupy.cuda.Module()
            module.load(code)
            function = module.get_function(name)
            # Kernels can overlap only if they split the multiprocessor's cache alike.
            for attribute, value in (
                ("MAX_DYNAMIC_SHARED_SIZE_BYTES", self.target.shared_bytes),
                ("PREFERRED_SHARED_MEMORY_CARVEOUT", 100),
            ):
                key = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}")
                checked(driver.cuFuncSetAttribute(function.ptr, key, value))
        return function

    @contextmanager
    def job(self) -> Iterator["GpuJob"]:
        with _cuda_errors(), cupy.cuda.Device(self.index):
            self.jobs.add(job := GpuJob(self))
            try:
                yield job
            finally:
                self.jobs.remove(job)
                job.close()
                self._release_when_idle()

    def _release_when_idle(self) -> None:
        release = threading.Timer(IDLE_SECONDS, self._trim)
        release.daemon = True
        release.start()
        earlier, self._release = self._release, release
        if earlier:
            earlier.cancel()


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
        self._addresses: list[int] = []
        self._datasets: list[cupy.cuda.Memory] = []
        self._functions: dict[str, Future[cupy.cuda.Function]] = {}  # by source
        self._config = cache(partial(_launch_config, self._stream.ptr, alone=not gpu.jobs))

    def close(self) -> None:
        for address in self._addresses:
            runtime.freeAsync(address, self._stream.ptr)
        self._stream.synchronize()
        self._datasets.clear()
        self._functions.clear()

    def prepare(self, kernel: Kernel) -> None:
        if kernel.source not in self._functions:
            self._functions[kernel.source] = self._gpu.function(kernel.name, kernel.source)

    def allocate(self, size: int) -> int:
        address = int(self._with_room(lambda: runtime.mallocAsync(size, self._stream.ptr)))
        self._addresses.append(address)
        runtime.memsetAsync(address, 0, size, self._stream.ptr)
        return address

    def resident(self, array: np.ndarray) -> int:
        residents = self._gpu.residents
        with self._gpu.uploading:
            if (memory := residents.get(id(array))) is None:
                memory = self._with_room(lambda: cupy.cuda.Memory(array.nbytes))
                self.upload(memory.ptr, array)
                self._stream.synchronize()
                residents[id(array)] = memory
                weakref.finalize(array, residents.pop, id(array), None).atexit = False
        self._datasets.append(memory)
        return int(memory.ptr)

    def _with_room(self, allocate: Callable[[], T]) -> T:
        with suppress(MemoryError), _cuda_errors():
            return allocate()
        self._gpu.make_room()
        return allocate()

    def upload(self, address: int, array: np.ndarray) -> None:
        # The array is pageable, so CUDA has taken its own copy by the time this returns.
        array = np.ascontiguousarray(array)
        self._copy(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice)

    def download(self, address: int, into: np.ndarray) -> None:
        self._copy(into.ctypes.data, address, into.nbytes, runtime.memcpyDeviceToHost)
        self._stream.synchronize()

    def record(self, calls: Sequence[Call]) -> Callable[[], None]:
        for call in calls:
            self.prepare(call.kernel)
        wait({self._functions[call.kernel.source] for call in calls})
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
        # Spinning sees the end sooner than sleeping does, but takes a core for each job.
        stop = self._stream.record(cupy.cuda.Event(block=len(self._gpu.jobs) > 1))

        def read() -> float:
            stop.synchronize()
            return float(cupy.cuda.get_elapsed_time(start, stop)) / 1000

        return read

    def _copy(self, target: int, source: int, size: int, direction: int) -> None:
        runtime.memcpyAsync(target, source, size, direction, self._stream.ptr)

    def _launch(self, call: Call, overlaps: bool) -> None:
        config = self._config(call.kernel.block, overlaps)
        function = self._functions[call.kernel.source].result().ptr
        # The addresses lie side by side, so a kernel may take them one by one or as a struct.
        values = packed.array("Q", call.addresses)
        first, count = values.buffer_info()
        pointers = packed.array("Q", range(first, first + 8 * count, 8))
        checked(driver.cuLaunchKernelEx(config, function, pointers.buffer_info()[0], 0))


def _launch_config(stream: int, block: Block, overlaps: bool, alone: bool) -> driver.CUlaunchConfig:
    """Beside other jobs, shared memory that a block only reserves would keep their blocks out."""
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = block.count_x, block.count_y, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = block.threads, 1, 1
    config.sharedMemBytes = max(block.shared_bytes, block.reserved_bytes * alone)
    config.hStream = driver.CUstream(stream)
    if overlaps:
        overlap = driver.CUlaunchAttribute()
        overlap.id = (
            driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [overlap], 1
    return config
