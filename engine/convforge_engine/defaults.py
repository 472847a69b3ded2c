"""The network and the recipe that suit a dataset, for a spec that names no preset."""

import math
from typing import Any

from convforge_engine.data.dataset import DatasetInfo, Shape
from convforge_engine.network import Network
from convforge_engine.spec import MAX_SHIFT, Block, Conv, Dense, PresetName

FILTERS = (32, 64, 128, 128, 256)  # by depth; the last one repeats
LAST_MAP_PIXELS = 25  # pooling goes on until a map is no larger
EPOCH_STEPS = 32  # a small dataset's batch shrinks to give at least about this many
JOB_STEPS = 800  # and its epochs grow to give about this many
BATCH_VALUES = 2**25  # in one layer; large images get a smaller batch
UNEVEN = 3  # the ratio of the commonest class to the rarest from which classes are weighted
SMALL_SET = 10_000  # training images
SMALLEST_SHIFTED_SIDE = 16
ENOUGH_TO_CHOOSE = 100  # validation images
CONTINUED_LEARNING_RATE = 0.001  # the usual rate makes a model forget much of its parent


def model(image: Shape) -> PresetName | list[Block]:
    height, width, channels = image
    if channels == 1 and 24 <= min(height, width) <= max(height, width) <= 32:
        return "paper"
    pools: list[int] = []
    while height * width > LAST_MAP_PIXELS and min(height, width) > 1:
        pools.append(2)
        height, width = height // 2, width // 2
    if min(image.height, image.width) > 2:  # room for a filter: at least two conv blocks
        pools = [1] * (2 - len(pools)) + pools
    convs = [
        Conv(filters=FILTERS[min(depth, len(FILTERS) - 1)], pool=pool)
        for depth, pool in enumerate(pools)
    ]
    return [*convs, Dense(units=128, dropout=0.2)]


def recipe(network: Network, dataset: DatasetInfo) -> dict[str, Any]:
    """The fields of a spec that depend on the amount of data."""
    train_count = dataset.splits["train"]
    wanted = min(train_count / EPOCH_STEPS, BATCH_VALUES / network.largest_map)
    batch_size: int = 2 ** min(max(math.floor(math.log2(wanted)), 4), 7)  # 16 to 128
    batch_size = max(1, min(batch_size, train_count, network.largest_batch))
    # A class that many batches lack takes longer to learn.
    counts = _present(dataset)
    scarce = is_uneven(dataset) and batch_size * min(counts) < sum(counts)
    epochs = math.ceil(JOB_STEPS * (2 if scarce else 1) / math.ceil(train_count / batch_size))
    return {"batch_size": batch_size, "epochs": min(max(epochs, 5), 60)}


def shift(dataset: DatasetInfo) -> int:
    """A small set is otherwise learnt by heart. Mirroring would spoil letters and arrows."""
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
