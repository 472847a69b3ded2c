"""What a spec refuses, and what is filled in."""

import pytest
from pydantic import ValidationError

from convforge_engine.data.dataset import DatasetInfo, Shape
from convforge_engine.data.named import NAMED
from convforge_engine.errors import InvalidSpecError
from convforge_engine.presets import PRESETS, complete, network_of
from convforge_engine.spec import (
    Augment,
    Conv,
    Dense,
    GlobalPool,
    Optimizer,
    TrainingSpec,
    Views,
)


def info(image, count=1000, classes=10):
    return DatasetInfo(Shape(*image), tuple(map(str, range(classes))), {"train": count, "test": 1})


MNIST, CIFAR = NAMED["mnist"], info((32, 32, 3), 50_000)


def photos(*counts):
    splits = {"train": sum(counts), "validation": sum(counts) // 4}
    return DatasetInfo(Shape(96, 128, 3), ("a", "b"), splits, True, counts)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"epoch": 5}, "epoch"),
        ({"epochs": "5"}, "epochs"),
        ({"epochs": True}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"seed": 2**32}, "seed"),
        ({"model": "resnet"}, "model"),
        ({"model": [{"type": "conv", "filters": 8, "kernel": 8}]}, "kernel"),
        ({"model": [{"type": "dense", "units": 8, "pool": 2}]}, "pool"),
        ({"optimizer": {"learning_rate": float("nan")}}, "learning_rate"),
    ],
)
def test_a_mistake_is_refused_by_its_field(fields, named):
    with pytest.raises(ValidationError) as refusal:
        TrainingSpec.model_validate(fields)
    assert named in refusal.value.errors()[0]["loc"]


@pytest.mark.parametrize("model", [None, *PRESETS, [Dense(units=5)], []])
@pytest.mark.parametrize(
    "dataset", [info((32, 32, 1), 60_000), info((33, 40, 3), 200), photos(194, 6)]
)
def test_a_completed_spec_repeats_itself(model, dataset):
    completed = complete(TrainingSpec(model=model), dataset)
    posted = TrainingSpec.model_validate_json(completed.model_dump_json())
    assert complete(posted, dataset) == complete(completed, dataset) == completed


def test_the_users_fields_override_a_presets_recipe():
    asked = TrainingSpec(model="sprint", epochs=3, optimizer=Optimizer(weight_decay=0.5))
    spec = complete(asked, MNIST)
    assert (spec.epochs, spec.batch_size) == (3, 256)
    assert (spec.optimizer.learning_rate, spec.optimizer.weight_decay) == (0.008, 0.5)


def test_sgd_brings_its_own_rate_and_momentum():
    spec = complete(TrainingSpec(model="sprint", optimizer=Optimizer(name="sgd")), MNIST)
    assert (spec.optimizer.learning_rate, spec.optimizer.momentum) == (0.1, 0.9)


@pytest.mark.parametrize(
    ("model", "asked", "expected"),
    [
        ("cifar", {}, ("muon", 0.192, 0.6)),
        ("cifar", {"learning_rate": 0.1}, ("muon", 0.1, 0.6)),
        ("cifar", {"name": "adamw"}, ("adamw", 0.003, 0.8)),
        ([Conv(filters=4, norm=True)], {}, ("adamw", 0.003, 0.8)),
        ([Conv(filters=4, norm=True)], {"name": "muon"}, ("muon", 0.22, 0.6)),
        (None, {"learning_rate": 0.001}, ("adamw", 0.001, 0.8)),
    ],
)
def test_an_optimizer_never_gets_anothers_numbers(model, asked, expected):
    found = complete(TrainingSpec(model=model, optimizer=Optimizer(**asked)), CIFAR).optimizer
    assert (found.name, found.learning_rate, found.momentum) == expected


@pytest.mark.parametrize(("dataset", "preset"), [(CIFAR, "cifar"), (photos(99, 99), "photo")])
def test_photos_get_a_preset_by_default_but_are_mirrored_only_if_it_is_named(dataset, preset):
    default, named = (complete(TrainingSpec(model=model), dataset) for model in (None, preset))
    assert default.model == preset
    assert (default.augment.flip, default.test_augment.flip) == (False, False)
    assert (named.augment.flip, named.test_augment.flip) == (True, True)


@pytest.mark.parametrize("dataset", [MNIST, CIFAR])
def test_a_cpu_gets_a_default_that_it_can_afford(dataset):
    def flop(spec):
        return network_of(spec, dataset).training_flop * dataset.splits["train"] * spec.epochs

    full, frugal = (complete(TrainingSpec(), dataset, frugal=each) for each in (False, True))
    assert flop(frugal) < 2e13 < flop(full)
    assert complete(frugal, dataset) == frugal


def test_a_presets_views_follow_what_training_shows():
    spec = complete(TrainingSpec(model="cifar", augment=Augment(flip=False)), CIFAR)
    assert (spec.augment.shift, spec.test_augment) == (2, Views(shift=1))


@pytest.mark.parametrize(
    ("image", "count", "expected"),
    [
        ((32, 32, 3), 50_000, (1024, 11)),
        ((32, 32, 3), 45_000, (1024, 12)),
        ((32, 32, 3), 5000, (256, 35)),
        ((32, 32, 3), 300, (16, 60)),
        ((224, 224, 3), 50_000, (32, 11)),
    ],
)
def test_a_recipe_with_norm_is_scaled_to_the_dataset(image, count, expected):
    spec = complete(TrainingSpec(model="cifar"), info(image, count))
    assert (spec.batch_size, spec.epochs) == expected


@pytest.mark.parametrize("model", [None, [Conv(filters=4)]])
def test_a_small_dataset_gets_smaller_batches_and_more_epochs(model):
    small, large = (complete(TrainingSpec(model=model), info((9, 9, 3), n)) for n in (200, 200_000))
    assert (small.batch_size, small.epochs) == (16, 60)
    assert (large.batch_size, large.epochs) == (128, 5)


@pytest.mark.parametrize(
    ("counts", "asked", "expected"),
    [
        ((100, 100), {}, ("none", False, None, 9)),
        ((194, 6), {}, ("balanced", True, 30, 9)),
        ((776, 24), {"model": [Conv(filters=4)]}, ("balanced", True, 16, 0)),
        ((600, 200), {"model": [Conv(filters=4)]}, ("balanced", True, None, 0)),
        ((194, 6), {"epochs": 100}, ("balanced", True, None, 9)),
        ((194, 6), {"keep_best": False}, ("balanced", False, None, 9)),
        ((194, 6), {"model": "paper"}, ("balanced", False, None, 0)),
        ((100, 100), {"patience": 3, "augment": {"flip": True}}, ("none", True, 3, 9)),
        ((100_000, 100_000), {}, ("none", True, 18, 9)),
    ],
)
def test_the_recipe_guards_against_what_the_dataset_risks(counts, asked, expected):
    spec = complete(TrainingSpec.model_validate(asked), photos(*counts))
    assert (spec.class_weights, spec.keep_best, spec.patience, spec.augment.shift) == expected


@pytest.mark.parametrize("count", [1, 10, 200_000])
@pytest.mark.parametrize(
    "image",
    [(1, 1, 1), (1, 900, 1), (2, 2, 3), (5, 5, 1), (8, 2000, 3), (28, 28, 3), (1024, 768, 3)],
)
def test_the_default_fits_any_dataset(image, count):
    dataset = info(image, count, classes=1000)
    spec = complete(TrainingSpec(), dataset)
    assert spec.batch_size <= count
    assert network_of(spec, dataset).parameter_count < 6_000_000


def test_a_preset_that_does_not_fit_is_named_with_a_way_out():
    with pytest.raises(InvalidSpecError, match=r"'paper'.*8x8.*Leave the model out") as refusal:
        complete(TrainingSpec(model="paper"), NAMED["digits"])
    assert refusal.value.field == "model"


@pytest.mark.parametrize(
    ("fields", "side", "field", "message"),
    [
        ({"model": [Conv(filters=4, pool=3)] * 4}, 28, "model.3", "nothing of its 1x1"),
        ({"model": [Conv(filters=4, kernel=7, padding="valid")]}, 6, "model.0", "nothing"),
        ({"model": [Dense(units=4), Conv(filters=4)]}, 28, "model.1", "cannot follow"),
        ({"model": [Conv(filters=512), Dense(units=8192)]}, 28, "model.1", "limit"),
        ({"model": [Conv(filters=512)], "batch_size": 8192}, 32, "batch_size", "at most 2048"),
        ({"model": [Conv(filters=1024, pool=3)] * 5}, 2048, "model", "smaller images"),
        ({"model": [Conv(filters=4, norm=True)], "batch_size": 1}, 2, "batch_size", "one value"),
        ({"model": "paper", "optimizer": {"name": "muon"}}, 28, "optimizer.name", "has none"),
        ({"model": [GlobalPool()]}, 28, "model.0", "after a conv"),
        ({"model": [Conv(filters=1, pool=1, residual=1)]}, 28, "model.0.residual", "reaches back"),
        (
            {"model": [Conv(filters=4), Conv(filters=4, residual=1)]},
            28,
            "model.1.residual",
            "14x14x4",
        ),
    ],
)
def test_an_impossible_network_names_its_block(fields, side, field, message):
    with pytest.raises(InvalidSpecError, match=message) as refusal:
        complete(TrainingSpec(**fields), info((side, side, 1)))
    assert refusal.value.field == field
