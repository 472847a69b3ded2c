"""Planning and NVRTC need no GPU, so every generation's kernels are checked everywhere."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from convforge_engine.cuda.cache import SOURCE_FOLDER, Cache
from convforge_engine.cuda.footprint import SPARE_BYTES, bytes_needed
from convforge_engine.cuda.operations import Operations
from convforge_engine.cuda.plan import EvaluationPlan
from convforge_engine.cuda.target import Target
from convforge_engine.cuda.tiler import Tiler
from convforge_engine.cuda.trainer import Trainer
from convforge_engine.cuda.training_plan import TrainingPlan
from convforge_engine.data.dataset import Shape
from convforge_engine.errors import InvalidSpecError
from convforge_engine.network import build_network
from convforge_engine.presets import PRESETS
from convforge_engine.spec import Conv, Dense, GlobalPool, TrainingSpec, Views
from tests.engine.cuda.emulator import CountingJob
from tests.engine.random_networks import random_dataset

TARGETS = [
    Target("sm_75", 75, 40, 64 * 1024),
    Target("sm_80", 80, 108, 163 * 1024),
    Target("sm_86", 86, 28, 99 * 1024),
    Target("sm_90a", 90, 132, 227 * 1024),
    Target("sm_120", 120, 170, 99 * 1024),
]
MOST_SPILLED_BYTES = 64


def kernels_of(target, network, batch_size, optimizer="adamw"):
    arguments = Operations(Tiler(target, Cache())), network, batch_size
    plans = TrainingPlan(*arguments, optimizer), EvaluationPlan(*arguments, Views())
    return {launch.kernel for plan in plans for launch in plan.step}


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.architecture)
def test_every_kernel_compiles_cleanly(target, monkeypatch):
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")  # a cached kernel comes with no report
    compiler = pytest.importorskip("convforge_engine.cuda.compiler")
    normed = [
        Conv(filters=64, pool=1, norm=True, activation="gelu"),
        Conv(filters=64),
        GlobalPool(),
    ]
    wide = build_network(normed, Shape(16, 16, 3), 10)
    odd = build_network([Dense(units=70, dropout=0.2)], Shape(90, 70, 3), 300)
    kernels = kernels_of(target, wide, 512, "muon")
    kernels |= {each for each in kernels_of(target, odd, 9, "sgd") if each.name != "gather"}
    files = {path.stem for path in SOURCE_FOLDER.glob("kernels/*.cu")}
    assert {kernel.name for kernel in kernels} == files
    assert any("warpgroup" in kernel.source for kernel in kernels) == target.has_warpgroups

    def report(kernel):
        return compiler.compile_kernel(
            kernel.name, kernel.source, target.architecture, "-Xptxas=-v"
        )[1]

    with ThreadPoolExecutor() as pool:
        for kernel, log in zip(kernels, pool.map(report, kernels), strict=True):
            assert "warning" not in log
            assert "wgmma" not in log  # it would say that products cannot overlap
            assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= MOST_SPILLED_BYTES
            if "warpgroup" in kernel.source:  # with fewer, one would wait for ever to get its share
                assert f"Used {65536 // kernel.block.threads // 8 * 8} registers" in log


@pytest.mark.parametrize("preset", ["paper", "resnet9", "cifar"])
def test_the_memory_estimate_covers_what_a_job_takes(preset):
    dataset = random_dataset(Shape(32, 32, 3), 10, 100, 3000)
    network, job = build_network(PRESETS[preset].blocks, Shape(32, 32, 3), 10), CountingJob()
    spec = TrainingSpec(batch_size=4096, test_augment=Views(flip=True))
    trainer = Trainer(job, Tiler(TARGETS[3], Cache()), network, spec, dataset)
    trainer.evaluate("test")
    trainer.evaluate("test", all_views=True)
    assert job.taken <= bytes_needed(spec, dataset, network, 4096) <= 1.2 * job.taken + SPARE_BYTES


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
                norm=choose.random() < 0.5,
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
