import platform
import shutil

import pytest

from convforge_engine.cuda.target import Target
from convforge_engine.devices import usable_gpus
from convforge_engine.errors import GpuUnusableError
from tests.engine.cuda.emulator import EmulatedGpu


def real_gpu(**options):
    try:
        index = usable_gpus()[0]
    except GpuUnusableError as error:
        pytest.skip(f"needs a GPU: {error}")
    from convforge_engine.cuda.device import Gpu

    return Gpu(index, **options)


@pytest.fixture(scope="session")
def gpu():
    return real_gpu()


@pytest.fixture(scope="session")
def oldest_gpu():
    return real_gpu(oldest_path=True)


@pytest.fixture(scope="session")
def emulated_gpu(tmp_path_factory):
    if platform.system() != "Linux" or not shutil.which("g++"):
        pytest.skip("emulating a GPU needs Linux and g++ 12 or newer")
    # Few multiprocessors, so that small networks give a block several tiles.
    return EmulatedGpu(Target("none", 90, 4, 100 * 1024), tmp_path_factory.mktemp("kernels"))
