"""Seeded networks with awkward shapes, each with a small dataset and a recipe."""

import random
from dataclasses import dataclass, replace

import numpy as np

from convforge_engine.backend import State
from convforge_engine.data.dataset import Dataset, Shape, Split
from convforge_engine.errors import InvalidSpecError
from convforge_engine.network import Network, build_network
from convforge_engine.schedule import Schedule
from convforge_engine.spec import (
    Augment,
    Conv,
    Dense,
    GlobalPool,
    Optimizer,
    TrainingSpec,
    Views,
)

EVERY_FEATURE = {
    "model": [
        Conv(filters=5, kernel=2, pool=1, padding="valid", activation="gelu"),
        Conv(filters=6, norm=True, activation="gelu", init="identity"),
        Conv(filters=6, pool=1, norm=True, residual=1),
        GlobalPool(),
        Dense(units=9, dropout=0.2, activation="gelu"),
    ],
    "optimizer": Optimizer(name="muon"),
    "augment": Augment(shift=1, flip=True, brightness=0.1, contrast=0.1),
    "test_augment": Views(shift=1, flip=True),
}


@dataclass(frozen=True)
class Case:
    network: Network
    spec: TrainingSpec
    dataset: Dataset

    def state(self):
        """Weights that keep signals alive, biases that are not zero, and some negative scales."""
        generator = np.random.default_rng(self.spec.seed)
        parameters = np.empty(self.network.parameter_count, np.float32)
        for layer in self.network.layers:
            weights = layer.weights(parameters)
            weights[:] = generator.normal(0, layer.fan_in**-0.5, weights.shape)
            layer.biases(parameters)[:] = generator.normal(0.1, 0.1, layer.filters)
            if layer.has_norm:
                scales, means, variances = layer.norm(parameters)
                signs = generator.choice([1, 1, 1, -1], layer.filters)
                scales[:] = signs * generator.uniform(0.5, 1.5, layer.filters)
                means[:] = generator.normal(0, 0.3, layer.filters)
                variances[:] = generator.uniform(0.5, 1.5, layer.filters)
        return State.starting_at(parameters)

    def steps(self, count):
        """The first steps of the recipe, which has at least 20."""
        return Schedule(self.spec, len(self.dataset.splits["train"])).steps(0, count)

    def with_spec(self, **fields):
        return replace(self, spec=self.spec.model_copy(update=fields))


def random_case(seed, *, largest_side=20, most_filters=20, largest_batch=24, rich=False):
    """Covers every kernel, padding and pool, images down to 1x1, and no blocks at all.

    `rich` adds norm, GELU, residuals, global pools, Muon, colour jitter and views.
    """
    choose = random.Random(seed)
    network = (_rich_network if rich else _random_network)(choose, largest_side, most_filters)
    batch_size = choose.randint(min(4, largest_batch) if rich else 1, largest_batch)
    name = choose.choice(["adamw", "sgd"])
    spec = TrainingSpec(
        model=list(network.blocks),
        epochs=20,
        batch_size=batch_size,
        seed=seed,
        optimizer=Optimizer(
            name=name,
            learning_rate=0.002 if name == "adamw" else 0.01,
            momentum=choose.choice([0.0, 0.8, 0.9]),
            nesterov=choose.random() < 0.5,
            weight_decay=choose.choice([0.0, 0.05]),
        ),
        warmup=choose.choice([0.0, 0.15]),
        decay=choose.choice(["linear", "cosine", "none"]),
        label_smoothing=choose.choice([0.0, 0.1]),
        augment=Augment(shift=choose.choice([0, 1, 3]), flip=choose.random() < 0.5),
    )
    train_count = choose.randint(batch_size if rich else 2, 3 * batch_size + 5)
    dataset = random_dataset(
        network.image, network.classes, train_count, choose.randint(1, 50), seed
    )
    case = Case(network, spec, dataset)
    return _with_rich_recipe(case, choose) if rich else case


def _with_rich_recipe(case, choose):
    optimizer = case.spec.optimizer
    if case.network.has_norm and choose.random() < 0.5:
        muon = {"name": "muon", "learning_rate": 0.05, "adamw_share": 0.03, "bias_share": 0.1}
        optimizer = optimizer.model_copy(update=muon)
    jitter = {"brightness": choose.choice([0.0, 0.3]), "contrast": choose.choice([0.0, 0.2])}
    jitter["cutout"] = case.spec.seed % 4 * 3
    return case.with_spec(
        optimizer=optimizer,
        augment=case.spec.augment.model_copy(update=jitter),
        test_augment=Views(shift=choose.choice([0, 1, 2]), flip=choose.random() < 0.5),
    )


def random_dataset(image, classes, train_count, test_count, seed=0):
    """Each class is a pattern under noise, so there is something to learn."""
    generator = np.random.default_rng(seed)
    patterns = generator.integers(0, 128, (classes, *image), np.uint8)

    def split(count):
        labels = generator.integers(0, classes, count, np.int32)
        return Split(
            patterns[labels] + generator.integers(0, 128, (count, *image), np.uint8), labels
        )

    names = tuple(f"class {index}" for index in range(classes))
    return Dataset(names, {"train": split(train_count), "test": split(test_count)})


def _random_network(choose, largest_side, most_filters):
    conv_count, dense_count = choose.choice([0, 1, 2, 2, 3]), choose.randint(0, 2)
    while True:
        sides = choose.randint(1, largest_side), choose.randint(1, largest_side)
        image = Shape(*sides, choose.choice([1, 2, 3, 4, 9]))
        convs = [
            Conv(
                filters=choose.randint(1, most_filters),
                kernel=choose.randint(1, 7),
                padding=choose.choice(["valid", "same"]),
                pool=choose.randint(1, 3),
            )
            for _ in range(conv_count)
        ]
        denses = [
            Dense(units=choose.randint(2, 2 * most_filters), dropout=choose.choice([0.0, 0.3]))
            for _ in range(dense_count)
        ]
        try:
            return build_network([*convs, *denses], image, choose.choice([2, 3, 10, 37]))
        except InvalidSpecError:
            continue


def _rich_network(choose, largest_side, most_filters):
    def conv(**fields):
        drawn = {
            "filters": choose.randint(2, most_filters),
            "kernel": choose.choice([1, 2, 3, 3, 3, 4, 5]),
            "padding": choose.choice(["valid", "same", "same"]),
            "pool": choose.choice([1, 2, 2, 3]),
            "norm": choose.random() < 0.7,
            "activation": activation(),
            "init": choose.choice(["random", "identity"]),
        }
        return Conv(**drawn | fields)

    def activation():
        return choose.choice(["relu", "gelu"])

    def residual(filters):
        level, span = {"padding": "same", "pool": 1}, choose.randint(1, 2)
        between = [conv(**level) for _ in range(span - 1)]
        return [*between, conv(**level, filters=filters, residual=span)]

    def maybe(chance, *blocks):
        return list(blocks) if choose.random() < chance else []

    while True:
        sides = choose.randint(1, largest_side), choose.randint(1, largest_side)
        image = Shape(*sides, choose.choice([1, 2, 3, 3, 4]))
        plain = {"filters": 24, "padding": "valid", "pool": 1}
        blocks = maybe(0.3, Conv(**plain, kernel=choose.randint(1, 3), activation=activation()))
        if blocks:
            blocks += maybe(0.2, *residual(24))
        for _ in range(choose.randint(1, 2)):
            blocks.append(conv())
            blocks += maybe(0.4, *residual(blocks[-1].filters))
        blocks += maybe(0.6, GlobalPool(mode=choose.choice(["max", "average"])))
        units, dropout = choose.randint(2, 2 * most_filters), choose.choice([0.0, 0.3])
        blocks += maybe(0.4, Dense(units=units, dropout=dropout, activation=activation()))
        try:
            return build_network(blocks, image, choose.choice([2, 3, 10, 37]))
        except InvalidSpecError:
            continue
