"""A run that is stopped at a checkpoint goes on as if it never was."""

from contextlib import closing

import pytest

from convforge_engine import training
from convforge_engine.cpu.device import Cpu
from convforge_engine.data.dataset import Shape
from convforge_engine.errors import InvalidModelError
from convforge_engine.records import Epoch
from convforge_engine.resumption import Checkpoint
from convforge_engine.spec import Augment, Conv, Dense, Optimizer, TrainingSpec
from tests.engine.random_networks import EVERY_FEATURE, random_dataset

CPU = Cpu(threads=1)
DATASET = random_dataset(Shape(6, 5, 3), classes=4, train_count=60, test_count=20)
USUAL = {
    "model": [Conv(filters=4), Dense(units=9, dropout=0.2)],
    "epochs": 3,
    "batch_size": 16,
    "seed": 1,
    "augment": Augment(shift=1, flip=True),
}
CHOOSY = {"epochs": 60, "keep_best": True, "patience": 2, "decay": "none"}


def one_step(spec, resume=None, device=CPU):
    """The events up to the first checkpoint, or the end."""
    events = training.train(spec, DATASET, device, resume=resume, checkpoint_due=lambda: True)
    with closing(events):
        for event in events:
            yield event
            if isinstance(event, Checkpoint):
                return


def scores(events):
    return [(e.epoch, e.loss, e.accuracy, e.balanced_loss) for e in events if isinstance(e, Epoch)]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"optimizer": Optimizer(name="sgd")},
        CHOOSY | {"optimizer": Optimizer(learning_rate=0.1)},
        CHOOSY | EVERY_FEATURE,
    ],
    ids=["adamw", "sgd", "best epoch and patience", "every feature"],
)
def test_a_run_stopped_after_every_step_ends_as_an_undisturbed_one(monkeypatch, fields):
    monkeypatch.setattr(training, "SLICE_SECONDS", 0)  # so that the losses are summed alike
    spec = TrainingSpec(**USUAL | fields)
    expected = list(training.train(spec, DATASET, CPU))
    events = list(one_step(spec))
    while isinstance(events[-1], Checkpoint):
        events += one_step(spec, Checkpoint.from_safetensors(events[-1].to_safetensors()))

    assert scores(events) == scores(expected)
    finished, undisturbed = events[-1], expected[-1]
    times = {"train_seconds", "eval_seconds", "setup_seconds"}
    assert finished.result.model_dump(exclude=times) == undisturbed.result.model_dump(exclude=times)
    assert finished.report == undisturbed.report
    assert finished.result.stopped_early == ("patience" in fields)


def test_a_result_names_every_device_that_trained_it():
    spec, other = TrainingSpec(**USUAL), Cpu(threads=2)
    *_, checkpoint = one_step(spec, device=other)
    *_, finished = training.train(spec, DATASET, CPU, resume=checkpoint)
    assert finished.result.device == f"{other.name} and {CPU.name}"


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-1],
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(b'format_version\\":1', b'format_version\\":2'),
    ],
    ids=["cut short", "a flipped bit", "a later version"],
)
def test_a_damaged_checkpoint_is_refused(damage):
    *_, checkpoint = one_step(TrainingSpec(**USUAL))
    with pytest.raises(InvalidModelError):
        Checkpoint.from_safetensors(damage(checkpoint.to_safetensors()))
