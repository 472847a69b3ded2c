"""Class weights, the choice of an epoch, and starting from another job."""

from dataclasses import replace

import numpy as np
import pytest

from convforge_engine import start
from convforge_engine.backend import MAX_WEIGHT_RATIO, class_weights
from convforge_engine.checkpoint import TrainedModel
from convforge_engine.cpu.backend import CpuBackend
from convforge_engine.cpu.device import Cpu
from convforge_engine.data.dataset import Dataset, Shape, Split
from convforge_engine.data.holdout import hold_out
from convforge_engine.data.named import NAMED, load_named
from convforge_engine.errors import InvalidSpecError
from convforge_engine.export import export
from convforge_engine.prediction import Predictor
from convforge_engine.presets import complete, total_steps
from convforge_engine.records import Epoch
from convforge_engine.spec import Dense, Optimizer, TrainingSpec, Views
from convforge_engine.training import train
from tests.engine.random_networks import EVERY_FEATURE, random_dataset

CPU = Cpu(threads=2)
SOURCE = random_dataset(Shape(6, 6, 3), classes=3, train_count=400, test_count=60)
POOL, TEST = SOURCE.splits["train"], SOURCE.splits["test"]


def run(dataset, parent=None, **fields):
    usual = {"seed": 1} if parent else {"seed": 1, "model": [Dense(units=64)]}
    *events, finished = train(TrainingSpec(**usual | fields), dataset, CPU, parent)
    return [event for event in events if isinstance(event, Epoch)], finished


def uploaded(split, classes=SOURCE.classes):
    return Dataset(classes, hold_out(split), held_out=True)


@pytest.fixture(scope="module")
def overfitting():
    """A third of the labels are wrong, so learning them by heart raises the validation loss."""
    noisy = np.where(np.arange(len(POOL)) % 3, POOL.labels, np.roll(POOL.labels, 1))
    return Dataset(SOURCE.classes, hold_out(Split(POOL.images, noisy)) | {"test": TEST}, True)


def test_the_defaults_find_a_class_with_three_percent_of_the_images(tmp_path):
    digits = load_named("digits", search_dir=None, cache_dir=tmp_path).splits
    known, fresh = digits["train"], digits["validation"]
    kept = known.take((known.labels != 8) | (np.cumsum(known.labels == 8) <= 40))
    dataset = uploaded(Split(kept.images, np.int32(kept.labels == 8)), ("other", "eight"))

    _, finished = run(dataset, model=None)

    found = Predictor(finished.model).probabilities(fresh.images).argmax(axis=1)
    assert found[fresh.labels == 8].mean() > 0.75
    assert found[fresh.labels != 8].mean() < 0.1
    assert not finished.result.warnings


def test_class_weights_find_what_plain_training_ignores():
    generator, labels = np.random.default_rng(0), np.int32(np.arange(4000) < 120)
    pixels = generator.normal(100 + 30 * labels, 20).astype(np.uint8).reshape(-1, 1, 1, 1)
    dataset = Dataset(("common", "rare"), dict.fromkeys(("train", "test"), Split(pixels, labels)))

    plain, weighted = run(dataset, class_weights="none")[1], run(dataset)[1]

    assert plain.result.accuracy > 0.96
    assert "not clearly better than guessing" in plain.result.warnings[0]
    assert weighted.report.per_class[1].recall > 0.65
    assert weighted.result.balanced_accuracy > 0.7


@pytest.mark.parametrize("counts", [(97, 3), (5, 0, 20), (100_000, 1)])
def test_class_weights_average_one_and_are_bounded(counts):
    labels = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    dataset = Dataset(tuple(map(str, counts)), {"train": Split(labels, labels)})
    weights = class_weights(TrainingSpec(class_weights="balanced"), dataset)
    assert weights[labels].mean() == pytest.approx(1)
    assert weights[-1] / weights[0] == pytest.approx(min(counts[0] / counts[-1], MAX_WEIGHT_RATIO))


def test_the_best_epoch_is_the_one_scored_and_saved(overfitting):
    epochs, finished = run(overfitting, epochs=30, keep_best=True)

    result, best = finished.result, min(epochs, key=lambda epoch: epoch.balanced_loss)
    assert result.kept_epoch == best.epoch < len(epochs) == 30
    assert (result.accuracy, result.balanced_accuracy) == (best.accuracy, best.balanced_accuracy)
    for name, score in ("validation", result), ("test", result.test):
        split = overfitting.splits[name]
        labels = Predictor(finished.model).probabilities(split.images).argmax(axis=1)
        assert np.mean(labels == split.labels) == score.accuracy
    last = run(overfitting, epochs=30, keep_best=False)[1].result
    assert last.kept_epoch == 30
    assert last.test.accuracy < result.test.accuracy


def test_the_kept_model_is_scored_on_its_views_as_it_predicts(overfitting):
    epochs, finished = run(overfitting, **EVERY_FEATURE, epochs=30, decay="none", patience=2)

    result = finished.result
    model = TrainedModel.from_safetensors(finished.model.to_safetensors())

    def accuracy(model, name):
        split = overfitting.splits[name]
        return np.mean(Predictor(model).probabilities(split.images).argmax(axis=1) == split.labels)

    assert result.kept_epoch < len(epochs)
    assert result.accuracy == finished.report.accuracy == accuracy(model, "validation")
    assert result.test.accuracy == accuracy(model, "test")
    plain = accuracy(replace(model, views=Views()), "validation")
    assert result.plain_accuracy == plain != result.accuracy


def test_training_stops_when_patience_runs_out(overfitting):
    epochs, finished = run(overfitting, epochs=100, patience=4)
    assert finished.result.stopped_early
    assert len(epochs) == finished.result.kept_epoch + 4


@pytest.mark.parametrize("asked", [{"keep_best": True}, {"patience": 2}])
def test_the_test_split_chooses_nothing(asked, monkeypatch):
    looked_at, evaluate = [], CpuBackend.evaluate
    monkeypatch.setattr(
        CpuBackend,
        "evaluate",
        lambda self, *args: looked_at.append(args[0]) or evaluate(self, *args),
    )
    spec = complete(TrainingSpec(epochs=3, **asked), SOURCE.info)

    epochs, finished = run(SOURCE, epochs=3, **asked)

    assert spec.validation_fraction == 0.2
    assert total_steps(spec, SOURCE.info) == sum(epoch.steps for epoch in epochs)
    assert looked_at == ["validation"] * 3 + ["test"]
    assert (finished.result.split, finished.result.test.size) == ("validation", len(TEST))


@pytest.mark.parametrize("model", [None, "paper", "sprint"])
def test_a_plain_job_holds_nothing_out_beside_a_test_split(model):
    spec = complete(TrainingSpec(model=model), NAMED["mnist"])
    assert (spec.keep_best, spec.patience, spec.validation_fraction) == (False, None, None)
    assert spec.class_weights == "none"
    assert start.job_dataset(spec, SOURCE, None) is SOURCE


def test_a_validation_split_that_came_with_the_files_is_not_redrawn():
    given = Dataset(SOURCE.classes, {"train": POOL, "validation": TEST})
    with pytest.raises(InvalidSpecError, match="came with a validation split"):
        run(given, validation_fraction=0.3)


@pytest.fixture(scope="module")
def parent():
    model = run(uploaded(POOL.take(np.arange(200))), epochs=5)[1].model
    return TrainedModel.from_safetensors(model.to_safetensors())


def test_a_job_starts_where_its_parent_ended_whatever_its_classes_and_brightness(parent):
    darker = Split(TEST.images // 2, np.int32([3, 0, 2])[TEST.labels])
    dataset = uploaded(darker, ("class 1", "new", "class 2", "class 0"))

    child = run(dataset, parent, epochs=1, optimizer=Optimizer(learning_rate=1e-9))[1].model

    before, after = (Predictor(model).probabilities(TEST.images) for model in (parent, child))
    after = after[:, [3, 0, 2]]
    np.testing.assert_allclose(after / after.sum(axis=1, keepdims=True), before, rtol=1e-4)


def test_a_job_takes_over_its_parents_norms():
    parent = run(SOURCE, **EVERY_FEATURE, epochs=1)[1].model
    first = start.first_parameters(parent.network, 2, SOURCE.classes, parent)
    assert np.array_equal(first, parent.parameters)


def test_no_job_is_scored_on_images_that_an_ancestor_trained_on(parent):
    child = run(uploaded(POOL.take(np.arange(200, 300))), parent, epochs=1)[1].model
    everything = Dataset(
        SOURCE.classes, hold_out(POOL) | {"test": POOL.take(np.arange(0, 400, 4))}, True
    )

    _, finished = run(everything, child, epochs=1)

    assert np.isin(parent.trained_on, child.trained_on).all()
    assert np.isin(everything.splits["test"].digests, parent.trained_on).any()
    used = start.job_dataset(TrainingSpec(), everything, child).splits
    for name, size in (
        ("validation", finished.result.split_size),
        ("test", finished.result.test.size),
    ):
        assert not np.isin(used[name].digests, child.trained_on).any()
        assert len(used[name]) == size


def test_a_job_whose_parent_saw_every_image_is_refused(parent):
    seen = POOL.take(np.isin(POOL.digests, parent.trained_on))
    with pytest.raises(InvalidSpecError, match="every image"):
        run(uploaded(seen), parent)


def test_a_parent_that_does_not_fit_is_refused_with_the_cause(parent):
    with pytest.raises(InvalidSpecError, match=r"6x6 colour.*7x6 grey"):
        complete(TrainingSpec(), replace(SOURCE.info, image=Shape(6, 7, 1)), parent)
    with pytest.raises(InvalidSpecError, match="Leave the model out"):
        complete(TrainingSpec(model=[Dense(units=5)]), SOURCE.info, parent)
    with pytest.raises(InvalidSpecError, match="not from an export"):
        run(SOURCE, TrainedModel.from_safetensors(export(parent, "safetensors")))
