"""A job's memory is estimated before it starts, and one that cannot fit is told what would."""

import re
import tracemalloc

import pytest

from convforge_engine.cpu import device, footprint
from convforge_engine.cpu.device import Cpu
from convforge_engine.data.dataset import Shape
from convforge_engine.errors import OutOfMemoryError
from convforge_engine.memory import check_fits
from convforge_engine.network import build_network
from convforge_engine.presets import PRESETS
from convforge_engine.spec import Conv, GlobalPool, TrainingSpec
from convforge_engine.training import train
from tests.engine.random_networks import random_dataset

PHOTO = build_network(PRESETS["photo"].blocks, Shape(96, 128, 3), 10)


@pytest.mark.parametrize(
    ("available", "advice"),
    [
        (2_000_000, "a batch_size of 32, or with the images uploaded at a size of 48x64x3."),
        (100_000, "It would fit with a batch_size of 2."),
        (30_000, "a batch_size of 1 with the images uploaded at a size of 72x96x3."),
        (1000, "Use a smaller model."),
    ],
)
def test_a_refusal_names_what_would_fit(available, advice):
    with pytest.raises(OutOfMemoryError, match=re.escape(advice)):
        check_fits(PHOTO, 100, lambda net, batch: net.image.size * batch, available, "the card")


def test_a_job_too_large_fails_before_its_first_event_and_runs_as_advised(monkeypatch):
    monkeypatch.setattr(device, "bytes_available", lambda: 50_000_000)
    dataset = random_dataset(Shape(20, 20, 3), classes=2, train_count=4, test_count=1)
    spec = TrainingSpec(model=[Conv(filters=16, norm=True)], epochs=1, batch_size=8192)

    with pytest.raises(OutOfMemoryError, match="has 50 MB free") as refusal:
        next(train(spec, dataset, Cpu(1)))

    advised = int(re.search(r"batch_size of (\d+)", str(refusal.value))[1])
    assert list(train(spec.model_copy(update={"batch_size": advised}), dataset, Cpu(1)))


@pytest.mark.parametrize("norm", [False, True])
def test_the_estimate_is_near_what_a_job_takes(norm):
    blocks = [Conv(filters=12, pool=pool, norm=norm, activation="gelu") for pool in (1, 2)]
    network = build_network([*blocks, GlobalPool()], Shape(64, 48, 3), 2)
    spec = TrainingSpec(model=list(network.blocks), epochs=1, batch_size=200)
    dataset = random_dataset(network.image, classes=2, train_count=4, test_count=1)
    tracemalloc.start()
    try:
        list(train(spec, dataset, Cpu(1)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < footprint.bytes_needed(network, spec.batch_size, threads=1) < 2 * peak


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(footprint, "CONTROL_GROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 500\nshmem 100\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert footprint.bytes_available() == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert footprint.bytes_available() > 10**6
