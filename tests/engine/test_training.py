"""The epoch loop, on the CPU back end."""

import tracemalloc

import numpy as np
import pytest

from convforge_engine import training
from convforge_engine.cpu import partition
from convforge_engine.cpu.bench import Bench
from convforge_engine.cpu.device import Cpu
from convforge_engine.data.dataset import Shape
from convforge_engine.errors import DivergedError, OutOfMemoryError
from convforge_engine.records import Epoch, Progress
from convforge_engine.spec import Augment, Conv, Dense, Optimizer, TrainingSpec
from convforge_engine.training import Finished, train
from tests.engine.random_networks import EVERY_FEATURE, random_case, random_dataset

CPU = Cpu(threads=2)
DATASET = random_dataset(Shape(9, 11, 3), classes=4, train_count=100, test_count=30)


def spec(**fields):
    blocks = [Conv(filters=7), Dense(units=19, dropout=0.2)]
    usual = {"model": blocks, "epochs": 3, "batch_size": 16, "seed": 1}
    return TrainingSpec(**usual | fields)


def finish(spec, dataset=DATASET, device=CPU):
    *_, finished = train(spec, dataset, device)
    return finished.result


def test_a_job_reports_progress_then_each_epoch_then_its_result():
    events = list(train(spec(), DATASET, CPU))

    epochs = [event for event in events if isinstance(event, Epoch)]
    assert isinstance(events[0], Progress)
    assert (events[0].step, events[0].steps) == (0, 21)
    assert [(epoch.epoch, epoch.steps) for epoch in epochs] == [(1, 7), (2, 7), (3, 7)]
    assert epochs[-1].loss < epochs[0].loss
    assert isinstance(events[-1], Finished)
    result = events[-1].result
    assert result.accuracy == epochs[-1].accuracy > 0.6
    assert (result.split, result.split_size, result.device) == ("test", 30, CPU.name)
    assert result.plain_accuracy is None
    assert result.train_seconds == pytest.approx(sum(epoch.seconds for epoch in epochs))


def test_the_seed_decides_the_weights():
    first, again, other = (finish(spec(seed=seed)).weights_sha256 for seed in (1, 1, 2))
    assert first == again != other


def test_weights_do_not_depend_on_the_number_of_threads():
    dataset = random_dataset(Shape(28, 28, 1), classes=10, train_count=150, test_count=40)
    job = spec(model="paper", epochs=1, batch_size=77, augment=Augment(shift=2, flip=True))
    assert len({finish(job, dataset, Cpu(threads)).weights_sha256 for threads in (1, 2, 5)}) == 1


def test_nor_do_they_with_norm_whose_sums_span_the_batch(monkeypatch):
    monkeypatch.setattr(partition, "CHUNK_FLOP", 1)
    monkeypatch.setattr(partition, "DENSE_CHUNK_IMAGES", 1)
    job = spec(**EVERY_FEATURE, batch_size=37)
    assert len({finish(job, device=cpu).weights_sha256 for cpu in (Cpu(1), CPU, Cpu(3))}) == 1


def test_weights_do_not_depend_on_the_length_of_slices(monkeypatch):
    whole_epochs = finish(spec())
    monkeypatch.setattr(training, "SLICE_SECONDS", 0)
    assert finish(spec()).weights_sha256 == whole_epochs.weights_sha256


@pytest.mark.parametrize("seed", range(4))
def test_a_saved_state_goes_on_exactly(seed):
    case = random_case(seed, rich=seed > 1)
    steps = case.steps(6)
    with CPU.open(case.network, case.spec, case.dataset) as backend:
        backend.set_state(case.state())
        backend.start_steps(steps[:3])()
        saved = backend.get_state()
        backend.start_steps(steps[3:])()
        undisturbed = backend.get_state()
    with CPU.open(case.network, case.spec, case.dataset) as backend:
        backend.set_state(saved)
        backend.start_steps(steps[3:])()
        assert np.array_equal(backend.get_state().parameters, undisturbed.parameters)
    assert not np.array_equal(saved.parameters, undisturbed.parameters)


@pytest.mark.filterwarnings("error")
def test_divergence_names_the_field_to_lower():
    with pytest.raises(DivergedError, match=r"Lower optimizer\.learning_rate"):
        finish(spec(optimizer=Optimizer(name="sgd", learning_rate=1e6)))


def test_lack_of_memory_says_what_to_shrink(monkeypatch):
    monkeypatch.setattr(Bench, "start_chunk", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(OutOfMemoryError, match="smaller batch_size"):
        finish(spec())


def test_a_job_closed_early_or_robbed_of_a_helper_leaves_the_next_unharmed(monkeypatch):
    monkeypatch.setattr(partition, "SMALLEST_CHUNK_FLOP", 0)
    cpu, expected = Cpu(2), finish(spec(), device=Cpu(1)).weights_sha256
    events = train(spec(epochs=10_000), DATASET, cpu)
    next(event for event in events if isinstance(event, Epoch))
    events.close()
    assert finish(spec(), device=cpu).weights_sha256 == expected

    events = train(spec(epochs=10_000), DATASET, cpu)
    next(events)
    cpu.crew.helpers[0].process.kill()
    with pytest.raises(OutOfMemoryError):
        list(events)
    assert finish(spec(), device=cpu).weights_sha256 == expected


def test_a_helper_ends_when_its_pipe_closes(monkeypatch):
    monkeypatch.setattr(partition, "SMALLEST_CHUNK_FLOP", 0)
    cpu = Cpu(2)
    finish(spec(), device=cpu)
    [helper] = cpu.crew.helpers
    helper.pipe.close()
    assert helper.process.wait(timeout=60) == 0


def test_large_images_and_batches_need_little_memory():
    dataset = random_dataset(Shape(256, 256, 3), classes=2, train_count=4, test_count=1)
    blocks = [Conv(filters=8, kernel=7, pool=3), Conv(filters=8, pool=3)]
    tracemalloc.start()
    try:
        finish(spec(model=blocks, epochs=1, batch_size=32), dataset)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 200e6  # the batch's patches alone would take 1.2 GB


@pytest.mark.parametrize("image", [(1, 1, 1), (1, 40, 3), (2, 2, 1), (3, 17, 2)])
def test_the_defaults_learn_images_of_any_shape(image):
    dataset = random_dataset(Shape(*image), classes=2, train_count=40, test_count=10, seed=3)
    epochs = [e for e in train(TrainingSpec(seed=0), dataset, CPU) if isinstance(e, Epoch)]
    assert epochs[-1].loss < 0.9 * epochs[0].loss


def test_the_defaults_learn_with_norm_once_images_are_large_enough():
    dataset = random_dataset(Shape(16, 17, 3), classes=3, train_count=40, test_count=20)
    *_, finished = train(TrainingSpec(seed=0, epochs=8), dataset, CPU)
    assert finished.model.network.has_norm
    assert finished.result.accuracy > 0.9


def test_a_deep_stack_without_batch_norm_learns():
    blocks = [Conv(filters=12, pool=1)] * 16
    assert finish(spec(model=blocks, epochs=8)).accuracy > 0.9
