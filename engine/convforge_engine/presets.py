"""Named networks with their recipes, and the filling in of whatever a spec leaves out."""

from dataclasses import dataclass
from typing import Any, TypeVar

from convforge_engine.data.dataset import DatasetInfo
from convforge_engine.defaults import default_model, default_recipe
from convforge_engine.errors import InvalidSpecError
from convforge_engine.network import Network, build_network
from convforge_engine.spec import Block, Conv, Dense, Optimizer, PresetName, TrainingSpec

Spec = TypeVar("Spec", bound=TrainingSpec)


@dataclass(frozen=True)
class Preset:
    description: str
    blocks: list[Block]
    recipe: dict[str, Any]  # the fields of a spec that differ from its defaults


def _valid(filters: int, kernel: int) -> Conv:
    return Conv(filters=filters, kernel=kernel, padding="valid")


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
}

SGD = Optimizer(name="sgd", learning_rate=0.1, momentum=0.9, weight_decay=0.0)


def complete(spec: Spec, dataset: DatasetInfo) -> Spec:
    """The spec with every field set. Completing it again changes nothing.

    Raises `InvalidSpecError` if it cannot be trained on this dataset.
    """
    model = default_model(dataset.image) if spec.model is None else spec.model
    network = network_of(spec.model_copy(update={"model": model}), dataset)
    if isinstance(spec.model, str):
        recipe = PRESETS[spec.model].recipe
    else:
        recipe = default_recipe(network, dataset.splits["train"])
    asked = spec.model_dump(exclude_unset=True)
    optimizer = SGD.model_dump() if spec.optimizer.name == "sgd" else recipe.get("optimizer", {})
    fields = recipe | asked | {"model": model, "seed": spec.seed}
    fields["optimizer"] = optimizer | asked.get("optimizer", {})
    completed = spec.model_validate(spec.model_validate(fields).model_dump())
    network.check_batch_size(completed.batch_size)
    return completed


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
            f"The preset {spec.model!r} is made for images of about 28x28 and does not fit this "
            f"dataset's {dataset.image.height}x{dataset.image.width}. Leave the model out to get "
            "a network that suits the dataset, or give your own blocks.",
        ) from error
