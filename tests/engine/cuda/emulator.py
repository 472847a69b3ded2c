"""Runs the real kernels on a CPU, so that their logic is tested where there is no GPU."""

import ctypes
import hashlib
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from convforge_engine.cuda.cache import SOURCE_FOLDER, Cache
from convforge_engine.cuda.tiler import Tiler
from convforge_engine.cuda.trainer import Trainer

INCLUDES = [Path(__file__).parent / "emulation", SOURCE_FOLDER / "kernels"]
LAUNCH = ctypes.CFUNCTYPE(None, ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p)
FLAGS = "-std=c++20 -O1 -march=native -w -shared -fPIC -fno-strict-aliasing -U_FORTIFY_SOURCE"


class EmulatedGpu:
    name = "emulated GPU"

    def __init__(self, target, folder):
        self.target, self.folder, self.cache = target, folder, Cache()
        header = shutil.copy(INCLUDES[0] / "libraries.h", folder)
        subprocess.run(["g++", *FLAGS.split(), "-c", "-xc++-header", header], check=True)

    @contextmanager
    def open(self, network, spec, dataset):
        with self.job() as job:
            yield Trainer(job, Tiler(self.target, self.cache), network, spec, dataset)

    @contextmanager
    def job(self):
        yield EmulatedJob(self.folder)


class EmulatedJob:
    def __init__(self, folder):
        self.folder, self.arrays, self.launchers = folder, [], {}

    def prepare(self, kernel):
        """Compiling waits for `record`, since a test may not run every kernel."""

    def compile(self, kernel):
        launch = f'extern "C" const auto launch = emulation::launch<{kernel.name}>;'
        library = self.folder / f"{hashlib.sha256(kernel.source.encode()).hexdigest()}.so"
        if not library.exists():
            includes = [f"-I{folder}" for folder in INCLUDES]
            includes += ["-include", self.folder / "libraries.h"]
            command = ["g++", *FLAGS.split(), *includes, "-xc++", "-", "-o", library]
            subprocess.run(command, input=kernel.source + launch, text=True, check=True)
        self.launchers[kernel.source] = LAUNCH(
            ctypes.c_void_p.in_dll(ctypes.CDLL(library), "launch").value
        )

    def allocate(self, size):
        return self.resident(np.zeros(size, np.uint8))

    def resident(self, array):
        self.arrays.append(array)
        return array.ctypes.data

    def upload(self, address, array):
        ctypes.memmove(address, array.tobytes(), array.nbytes)

    def download(self, address, into):
        ctypes.memmove(into.ctypes.data, address, into.nbytes)

    def record(self, calls):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self.compile, {kernel.source: kernel for kernel, _ in calls}.values()))

        def replay():
            for kernel, addresses in calls:
                pointers = (ctypes.c_void_p * len(addresses))(*addresses)
                self.launchers[kernel.source](kernel.block.count_x, kernel.block.count_y, pointers)

        return replay

    def stopwatch(self, work):
        began = time.perf_counter()
        work()
        seconds = time.perf_counter() - began
        return lambda: seconds


class CountingJob:
    """Runs nothing, and adds up the memory that it is asked for."""

    taken = 0

    def allocate(self, size):
        self.taken += size
        return 0

    def resident(self, array):
        return self.allocate(array.nbytes)

    def record(self, calls):
        return lambda: None

    def prepare(self, *_): ...

    upload = download = prepare
