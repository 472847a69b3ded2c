"""Named networks with their recipes, and the filling in of whatever a spec leaves out."""

from dataclasses import dataclass
from typing import Any, TypeVar

from convforge_engine import defaults
from convforge_engine.checkpoint import TrainedModel
from convforge_engine.data.dataset import DatasetInfo, Shape
from convforge_engine.data.holdout import default_fraction
from convforge_engine.errors import InvalidSpecError
from convforge_engine.network import Network, build_network
from convforge_engine.schedule import Schedule
from convforge_engine.spec import Block, Conv, Dense, GlobalPool, PresetName, TrainingSpec

Spec = TypeVar("Spec", bound=TrainingSpec)


@dataclass(frozen=True)
class Preset:
    description: str
    blocks: list[Block]
    recipe: dict[str, Any]  # the fields of a spec that differ from its defaults


def _valid(filters: int, kernel: int) -> Conv:
    return Conv(filters=filters, kernel=kernel, padding="valid")


def _normed(filters: int, pool: int = 2, **fields: Any) -> Conv:
    return Conv(filters=filters, pool=pool, norm=True, **fields)


def _residual(filters: int) -> list[Conv]:
    return [_normed(filters, 1), _normed(filters, 1, residual=2)]


def _for_photos(epochs: int, batch_size: int, shift: int) -> dict[str, Any]:
    return defaults.muon_recipe(epochs, batch_size) | {
        "augment": defaults.JITTER | {"shift": shift, "flip": True},
        "test_augment": {"shift": 1, "flip": True},
    }


PRESETS: dict[PresetName, Preset] = {
    "paper": Preset(
        "Two conv blocks and a dense block, after Choi and Jung (2017).",
        [_valid(32, 5), _valid(64, 5), Dense(units=256)],
        {},
    ),
    "lenet": Preset(
        "LeNet with the layer sizes of Caffe's MNIST example.",
        [_valid(20, 5), _valid(50, 5), Dense(units=500)],
        {"batch_size": 64},
    ),
    "sprint": Preset(
        "A lighter network that reaches 99% on MNIST in one epoch.",
        [_valid(24, 5), _valid(32, 3), Dense(units=256)],
        {"epochs": 1, "batch_size": 256, "optimizer": {"learning_rate": 0.008}},
    ),
    "vgg": Preset(
        "Six conv blocks with batch norm, for photos of about 32x32.",
        [_normed(filters, pool) for filters in (64, 128, 256) for pool in (1, 2)],
        _for_photos(epochs=12, batch_size=512, shift=3),
    ),
    "photo": Preset(
        "Five conv blocks with batch norm, for photos of about 128x128.",
        [_normed(filters) for filters in defaults.FILTERS],
        _for_photos(epochs=12, batch_size=256, shift=12),
    ),
    "resnet9": Preset(
        "David Page's residual network, for photos of 32x32 to 64x64.",
        [
            _normed(64, 1),
            _normed(128),
            *_residual(128),
            _normed(256),
            _normed(512),
            *_residual(512),
            GlobalPool(),
        ],
        _for_photos(epochs=12, batch_size=512, shift=4),
    ),
    "cifar": Preset(
        "The quickest to a good score on photos of about 32x32, after Keller Jordan's airbench.",
        [
            *(
                _normed(filters, pool, activation="gelu", init="identity")
                for filters, pool in zip((64, 64, 128, 192, 256, 256), (2, 1) * 3, strict=True)
            ),
            GlobalPool(),
        ],
        _for_photos(epochs=11, batch_size=1024, shift=2) | {"label_smoothing": 0.18},
    ),
}


def complete(
    spec: Spec, dataset: DatasetInfo, parent: TrainedModel | None = None, frugal: bool = False
) -> Spec:
    """The spec with every field set. Completing it again changes nothing.

    A `frugal` default network and recipe suit a CPU. Raises `InvalidSpecError` if the spec cannot
    be trained on this dataset.
    """
    model = spec.model
    if model is None:
        model = list(parent.network.blocks) if parent else defaults.model(dataset, frugal)
    if parent:
        _check_parent(parent, PRESETS[model].blocks if isinstance(model, str) else model, dataset)
    network = network_of(spec.model_copy(update={"model": model}), dataset)
    if isinstance(spec.model, str):
        recipe = defaults.scaled(PRESETS[spec.model].recipe, network, dataset)
    elif spec.model is None and not parent:
        recipe = defaults.whole_recipe(network, dataset, frugal)
    else:
        recipe = defaults.recipe(network, dataset)
        if spec.model is None:
            recipe["augment"] = {"shift": defaults.shift(dataset)}
    asked = spec.model_dump(exclude_unset=True)
    fields: dict[str, Any] = recipe | asked | {"model": model, "seed": spec.seed}
    fields.setdefault("class_weights", "balanced" if defaults.is_uneven(dataset) else "none")
    fields["augment"] = recipe.get("augment", {}) | asked.get("augment", {})
    fields["test_augment"] = _views(recipe, fields["augment"]) | asked.get("test_augment", {})
    fields["optimizer"] = _optimizer(spec, recipe, continues=parent is not None)
    fields |= _choice_of_epoch(spec, dataset, fields.get("epochs", spec.epochs))
    completed = spec.model_validate(spec.model_validate(fields).model_dump())
    network.check_batch_size(completed.batch_size)
    if len(completed.test_augment.changes) > network.largest_batch:
        raise InvalidSpecError(
            "test_augment",
            "One image's views are too large together. Ask for fewer, or use fewer filters.",
        )
    if completed.optimizer.name == "muon" and not network.has_norm:
        raise InvalidSpecError(
            "optimizer.name",
            'Muon trains the filters of conv blocks with "norm": true, and this model has none. '
            "Add norm to its conv blocks, or use adamw.",
        )
    return completed


def _views(recipe: dict[str, Any], augment: dict[str, Any]) -> dict[str, Any]:
    """A recipe's views, but none of a kind that training does not show the network."""
    views = recipe.get("test_augment", {})
    return {name: min(value, augment[name]) for name, value in views.items()}


def _optimizer(spec: TrainingSpec, recipe: dict[str, Any], continues: bool) -> dict[str, Any]:
    """The recipe's numbers hold only for its own optimizer."""
    asked, suggested = spec.optimizer.model_dump(exclude_unset=True), recipe.get("optimizer", {})
    # A bare rate cannot be meant for Muon, which nothing in such a request mentions.
    if continues or (spec.model is None and "learning_rate" in asked and "name" not in asked):
        suggested = {}
    own = suggested.get("name", "adamw")
    name = asked.get("name", own)
    usual = defaults.OPTIMIZERS[name].model_dump() | (suggested if name == own else {})
    if continues:
        usual["learning_rate"] = defaults.CONTINUED_LEARNING_RATES[name]
    return usual | asked


def _choice_of_epoch(spec: TrainingSpec, dataset: DatasetInfo, epochs: int) -> dict[str, Any]:
    """Only a validation split chooses, and no images are taken from training unless asked for."""
    fraction, has_validation = spec.validation_fraction, "validation" in dataset.splits
    if fraction and has_validation and not dataset.held_out:
        raise InvalidSpecError(
            "validation_fraction", "This dataset came with a validation split. Leave this out."
        )
    validation_count = _split_sizes(dataset, fraction)[1]
    is_preset = isinstance(spec.model, str)
    by_default = not is_preset and defaults.keep_best(dataset, validation_count)
    keep_best, patience = spec.keep_best, spec.patience
    if "keep_best" not in spec.model_fields_set:
        keep_best = by_default or patience is not None
    if "patience" not in spec.model_fields_set and by_default and keep_best:
        patience = None if "epochs" in spec.model_fields_set else defaults.patience(epochs)
    if (keep_best or patience) and not (has_validation or fraction):
        fraction = default_fraction(dataset.splits["train"])
    return {"keep_best": keep_best, "patience": patience, "validation_fraction": fraction}


def _check_parent(parent: TrainedModel, blocks: list[Block], dataset: DatasetInfo) -> None:
    def in_words(image: Shape) -> str:
        return f"{image.width}x{image.height} {'grey' if image.channels == 1 else 'colour'}"

    if parent.network.image != dataset.image:
        raise InvalidSpecError(
            "parent",
            f"The parent takes {in_words(parent.network.image)} images, and this dataset's are "
            f"{in_words(dataset.image)}. Upload them in the parent's size, or leave it out.",
        )
    if tuple(blocks) != parent.network.blocks:
        raise InvalidSpecError(
            "model", "A job has its parent's network, and this is another. Leave the model out."
        )


def total_steps(spec: TrainingSpec, dataset: DatasetInfo) -> int:
    """For a completed spec. An estimate where the job holds images out."""
    return Schedule(spec, _split_sizes(dataset, spec.validation_fraction)[0]).total_steps


def _split_sizes(dataset: DatasetInfo, fraction: float | None) -> tuple[int, int]:
    """About how many training and validation images a job has."""
    train, validation = dataset.splits["train"], dataset.splits.get("validation", 0)
    if not fraction:
        return train, validation
    held = int((train + validation) * fraction)
    return train + validation - held, held


def network_of(spec: TrainingSpec, dataset: DatasetInfo) -> Network:
    """The network of a completed spec."""
    assert spec.model is not None
    if not isinstance(spec.model, str):
        return build_network(spec.model, dataset.image, len(dataset.classes))
    try:
        return build_network(PRESETS[spec.model].blocks, dataset.image, len(dataset.classes))
    except InvalidSpecError as error:
        raise InvalidSpecError(
            "model",
            f"The preset {spec.model!r} does not fit this dataset's "
            f"{dataset.image.height}x{dataset.image.width} images. Leave the model out to get "
            "a network that suits the dataset, or give your own blocks.",
        ) from error
