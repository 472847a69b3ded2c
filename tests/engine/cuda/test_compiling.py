"""Planning and NVRTC need no GPU, so every generation's kernels are checked everywhere."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from convforge_engine.cuda.cache import SOURCE_FOLDER, Cache
from convforge_engine.cuda.layout import ParameterLayout
from convforge_engine.cuda.operations import Operations
from convforge_engine.cuda.plan import EvaluationPlan, TrainingPlan
from convforge_engine.cuda.target import Target
from convforge_engine.cuda.tiler import Tiler
from convforge_engine.data.dataset import Shape
from convforge_engine.errors import InvalidSpecError
from convforge_engine.network import build_network
from convforge_engine.presets import PRESETS
from convforge_engine.spec import Conv, Dense

TARGETS = [
    Target("sm_75", 75, 40, 64 * 1024),
    Target("sm_80", 80, 108, 163 * 1024),
    Target("sm_86", 86, 28, 99 * 1024),
    Target("sm_90a", 90, 132, 227 * 1024),
    Target("sm_120", 120, 170, 99 * 1024),
]
MOST_SPILLED_BYTES = 64


def kernels_of(target, network, batch_size, adamw=True):
    arguments = Operations(Tiler(target, Cache())), network, ParameterLayout(network), batch_size
    plans = TrainingPlan(*arguments, adamw), EvaluationPlan(*arguments)
    return {launch.kernel for plan in plans for launch in plan.step}


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.architecture)
def test_every_kernel_compiles_cleanly(target, monkeypatch):
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")  # a cached kernel comes with no report
    compiler = pytest.importorskip("convforge_engine.cuda.compiler")
    paper = build_network(PRESETS["paper"].blocks, Shape(28, 28, 1), 10)
    odd = build_network([Dense(units=70, dropout=0.2)], Shape(90, 70, 3), 300)
    kernels = kernels_of(target, paper, 128) | kernels_of(target, odd, 9, adamw=False)
    files = {path.stem for path in SOURCE_FOLDER.glob("kernels/*.cu")}
    assert {kernel.name for kernel in kernels} == files

    def report(kernel):
        return compiler.compile_kernel(kernel, target.architecture, "-Xptxas=-v")[1]

    with ThreadPoolExecutor() as pool:
        for log in pool.map(report, kernels):
            assert "warning" not in log
            assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= MOST_SPILLED_BYTES


def extreme_case(choose):
    """Each size is at one of its limits, or anywhere between them on a logarithmic scale."""

    def size(most):
        return choose.choice([1, most, *(round(most ** choose.random()) for _ in range(3))])

    while True:
        convs = [
            Conv(
                filters=size(1024),
                kernel=choose.randint(1, 7),
                padding=choose.choice(["valid", "same"]),
                pool=choose.randint(1, 3),
            )
            for _ in range(choose.randint(0, 3))
        ]
        blocks = convs + [Dense(units=size(8192)) for _ in range(choose.randint(0, 1))]
        image, batch_size = Shape(size(1024), size(1024), choose.choice([1, 3, 4])), size(8192)
        try:
            network = build_network(blocks, image, 1 + size(10_000))
            network.check_batch_size(batch_size)
        except InvalidSpecError:
            continue
        if network.parameter_count < 5_000_000:  # more would only slow the test
            return network, batch_size


@pytest.mark.parametrize("seed", range(20))
def test_any_legal_network_fits_any_gpu(seed):
    target = TARGETS[seed % 2 * 3]
    for kernel in kernels_of(target, *extreme_case(random.Random(seed))):
        block = kernel.block
        assert max(block.shared_bytes, block.reserved_bytes) <= target.shared_bytes
        assert 0 < block.threads <= 1024
        assert 0 < block.count_x < 2**31
        assert 0 < block.count_y < 2**16


def test_the_cache_outlives_a_process_and_mends_a_damaged_entry(tmp_path):
    assert Cache(tmp_path).get("key", lambda: b"first") == b"first"
    assert Cache(tmp_path).get("key", lambda: b"second") == b"first"
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert Cache(tmp_path).get("key", lambda: b"third") == b"third"
