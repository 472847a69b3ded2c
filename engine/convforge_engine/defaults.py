"""The network and the recipe that suit a dataset, where a spec leaves them out."""

import math
from typing import Any

from convforge_engine.data.dataset import DatasetInfo
from convforge_engine.network import Network
from convforge_engine.spec import MAX_SHIFT, Block, Conv, Dense, Optimizer, PresetName

FILTERS = (32, 64, 128, 128, 256)  # by depth; the last one repeats
LAST_MAP_PIXELS = 25  # pooling goes on until a map is no larger
EPOCH_STEPS = 32  # a small dataset's batch shrinks to give at least about this many
JOB_STEPS = 800  # and its epochs grow to give about this many
BATCH_VALUES = 2**25  # in one layer; large images get a smaller batch
UNEVEN = 3  # the ratio of the commonest class to the rarest from which classes are weighted
SMALL_SET = 10_000  # training images
SMALLEST_SHIFTED_SIDE = 16
ENOUGH_TO_CHOOSE = 100  # validation images
SMALLEST_NORMED_SIDE = 16
ENOUGH_FOR_WIDTH = 5000  # training images; on fewer, a wide network gains little for its time
FULL_SET = 50_000  # training images, for which the recipes of networks with norm are written
NORM_EPOCH_STEPS = 16
NORM_BATCH_VALUES = 2**27
FEWEST_EPOCHS, MOST_EPOCHS = 5, 60
FRUGAL_FLOP = 1e13  # a minute or two on a laptop
JITTER = {"brightness": 0.14, "contrast": 0.13}

OPTIMIZERS = {
    "adamw": Optimizer(),
    "sgd": Optimizer(name="sgd", learning_rate=0.1, momentum=0.9, weight_decay=0.0),
    "muon": Optimizer(name="muon", learning_rate=0.22, momentum=0.6),
}
# The usual rates make a model forget much of its parent.
CONTINUED_LEARNING_RATES = {"adamw": 0.001, "sgd": 0.03, "muon": 0.03}


def model(dataset: DatasetInfo, frugal: bool) -> PresetName | list[Block]:
    height, width, channels = image = dataset.image
    shorter, longer = sorted((height, width))
    if dataset.splits["train"] >= ENOUGH_FOR_WIDTH and shorter >= 24:
        if channels > 1 and longer <= 64 and not frugal:
            return "cifar"
        if channels == 1 and longer <= 32:
            if frugal:
                return "paper"
            stages = (32, 2), (64, 1), (64, 2), (128, 1), (128, 2)
            return [Conv(filters=filters, pool=pool, norm=True) for filters, pool in stages]
    pools: list[int] = []
    while height * width > LAST_MAP_PIXELS and min(height, width) > 1:
        pools.append(2)
        height, width = height // 2, width // 2
    if min(image.height, image.width) > 2:  # room for a filter: at least two conv blocks
        pools = [1] * (2 - len(pools)) + pools
    norm = shorter >= SMALLEST_NORMED_SIDE
    if norm and pools == [2] * len(FILTERS):
        return "photo"
    convs = [
        Conv(filters=FILTERS[min(depth, len(FILTERS) - 1)], pool=pool, norm=norm)
        for depth, pool in enumerate(pools)
    ]
    return [*convs] if norm else [*convs, Dense(units=128, dropout=0.2)]


def whole_recipe(network: Network, dataset: DatasetInfo, frugal: bool) -> dict[str, Any]:
    """For a network that `model` chose. It never mirrors, which would spoil letters and arrows."""
    if not network.has_norm:
        return recipe(network, dataset)
    side, is_grey = min(network.image[:2]), network.image.channels == 1
    if is_grey:
        full = muon_recipe(epochs=8, batch_size=512) | {"augment": {"shift": side // 20}}
    else:
        # Without mirroring it would learn the images by heart, but for the holes and a high rate.
        full = muon_recipe(epochs=36, batch_size=1024, boldness=1.25)
        full["augment"] = JITTER | {"shift": side // 10, "cutout": side * 3 // 8}
        full["test_augment"] = {"shift": 1}
    full["augment"]["shift"] = min(max(full["augment"]["shift"], shift(dataset)), MAX_SHIFT)
    fitted = scaled(full, network, dataset)
    affordable = int(FRUGAL_FLOP / (network.training_flop * dataset.splits["train"]))
    if frugal and affordable < fitted["epochs"]:
        fitted["epochs"] = max(affordable, FEWEST_EPOCHS)
        fitted["augment"].pop("cutout", None)  # it pays only over many epochs
    return fitted


def muon_recipe(epochs: int, batch_size: int, boldness: float = 1.0) -> dict[str, Any]:
    """For `FULL_SET` images. The rate is Muon's usual one at a batch of 1536."""
    rate = _at_batch(boldness * OPTIMIZERS["muon"].learning_rate, batch_size / 1536)
    optimizer = {"name": "muon", "learning_rate": rate}
    return {"epochs": epochs, "batch_size": batch_size, "warmup": 0.0, "optimizer": optimizer}


def scaled(full: dict[str, Any], network: Network, dataset: DatasetInfo) -> dict[str, Any]:
    """A `muon_recipe` for fewer or larger images: smaller batches, a lower rate, more epochs."""
    if not network.has_norm:
        return full
    count = dataset.splits["train"]
    wanted = min(count / NORM_EPOCH_STEPS, NORM_BATCH_VALUES / network.largest_map)
    batch_size = (
        full["batch_size"] if wanted >= full["batch_size"] else _batch(wanted, network, count)
    )
    epochs = round(full["epochs"] * math.sqrt(FULL_SET / count))
    rate = _at_batch(full["optimizer"]["learning_rate"], batch_size / full["batch_size"])
    return full | {
        "batch_size": batch_size,
        "epochs": min(max(epochs, full["epochs"]), MOST_EPOCHS),
        "optimizer": full["optimizer"] | {"learning_rate": rate},
        "augment": full["augment"]
        | {"shift": min(full["augment"]["shift"], min(network.image[:2]) // 8)},
    }


def _at_batch(rate: float, share: float) -> float:
    """A smaller batch's gradient is noisier, and Muon's steps are as long whatever the noise."""
    return round(rate * math.pow(share, 1 / 3), 3)


def _batch(wanted: float, network: Network, train_count: int) -> int:
    """A power of two from 16, where the images allow it."""
    size: int = 2 ** max(math.floor(math.log2(wanted)), 4)
    return max(network.smallest_batch, min(size, train_count, network.largest_batch))


def recipe(network: Network, dataset: DatasetInfo) -> dict[str, Any]:
    """The fields of a spec that depend on the amount of data."""
    train_count = dataset.splits["train"]
    wanted = min(train_count / EPOCH_STEPS, BATCH_VALUES / network.largest_map)
    batch_size = _batch(min(wanted, 128), network, train_count)
    # A class that many batches lack takes longer to learn.
    counts = _present(dataset)
    scarce = is_uneven(dataset) and batch_size * min(counts) < sum(counts)
    epochs = math.ceil(JOB_STEPS * (2 if scarce else 1) / math.ceil(train_count / batch_size))
    return {"batch_size": batch_size, "epochs": min(max(epochs, FEWEST_EPOCHS), MOST_EPOCHS)}


def shift(dataset: DatasetInfo) -> int:
    """A small set is otherwise learnt by heart."""
    side = min(dataset.image.height, dataset.image.width)
    wanted = side >= SMALLEST_SHIFTED_SIDE and dataset.splits["train"] <= SMALL_SET
    return min(side // 10, MAX_SHIFT) if wanted else 0


def is_uneven(dataset: DatasetInfo) -> bool:
    counts = _present(dataset)
    return bool(counts) and max(counts) >= UNEVEN * min(counts)


def _present(dataset: DatasetInfo) -> list[int]:
    return [count for count in dataset.class_counts if count]


def keep_best(dataset: DatasetInfo, validation_count: int) -> bool:
    """A few images pick an epoch by luck, which costs accuracy and flatters the score.

    That is still better than the last epoch where a rare class has by then been learnt by heart.
    """
    return validation_count >= (1 if is_uneven(dataset) else ENOUGH_TO_CHOOSE)


def patience(epochs: int) -> int | None:
    """Long, since the loss often stalls while the learning rate is high and falls later."""
    return epochs // 2 if epochs >= 20 else None
