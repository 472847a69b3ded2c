"""The networks that the benchmarks time, and the same weights, data and recipe for everyone."""

import math
import random
import subprocess
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from convforge_engine.cpu.inputs import normalised
from convforge_engine.data.dataset import Dataset, Shape, Split
from convforge_engine.errors import InvalidSpecError
from convforge_engine.network import Floats, Network, build_network
from convforge_engine.presets import PRESETS
from convforge_engine.randomness import shuffled
from convforge_engine.schedule import Schedule, Steps
from convforge_engine.spec import Block, Conv, Dense, GlobalPool, Optimizer, TrainingSpec

CLASSES = 10
IMAGES = 10_000
DATASET_BYTES = 2**25  # large images are fewer, so that a dataset is made in a moment
SGD = Optimizer(name="sgd", learning_rate=0.001, momentum=0.9, nesterov=False, weight_decay=0.0)

# A random network is about as large as the named ones.
RANDOM_BATCHES = (8, 2000)
RANDOM_GFLOP = (0.2, 25)
RANDOM_PARAMETERS = 1_500_000
WIDE_SIDES = (48, 224)
WIDE_BATCHES = (9, 512)
WIDE_GFLOP = (10, 500)


@dataclass(frozen=True)
class Workload:
    name: str
    image: Shape
    blocks: list[Block]
    batch_size: int

    @cached_property
    def network(self) -> Network:
        return build_network(self.blocks, self.image, CLASSES)

    @property
    def gflop(self) -> float:
        """In one training step."""
        return self.network.training_flop * self.batch_size / 1e9

    @property
    def images(self) -> int:
        return max(min(IMAGES, DATASET_BYTES // self.image.size), 2 * self.batch_size)

    @property
    def description(self) -> str:
        """Such as `28x28x1 C32k5vp2n Gmax D256`: filters, kernel, valid or same, pool, norm; a
        global pool; dense units."""
        return " ".join(["x".join(map(str, self.image)), *map(_in_short, self.blocks)])

    @property
    def spec(self) -> TrainingSpec:
        return TrainingSpec(
            model=self.blocks,
            batch_size=self.batch_size,
            seed=0,
            optimizer=SGD,
            warmup=0.0,
            decay="none",
            label_smoothing=0.0,
        )

    def parameters(self) -> Floats:
        """Larger than a job's, under which any network at all would start at the same loss."""
        return self.network.initial_parameters(seed=0) * np.float32(2)

    def dataset(self) -> Dataset:
        generator = np.random.default_rng(0)
        images = generator.integers(0, 256, (self.images, *self.image), np.uint8)
        split = Split(images, generator.integers(0, CLASSES, self.images, np.int32))
        return Dataset(tuple(map(str, range(CLASSES))), {"train": split, "test": split})

    def arrays(self) -> tuple[Floats, NDArray[np.int32]]:
        """The dataset for a peer, normalised ahead of time."""
        dataset = self.dataset()
        train = dataset.splits["train"]
        return normalised(train.images, dataset.normalisation), train.labels

    def steps(self, count: int) -> Steps:
        return Schedule(self.spec, self.images).steps(0, count)

    def batches(self, count: int) -> NDArray[np.int32]:
        """The images that those steps train on, as [step, slot]."""
        slots = np.arange(self.batch_size)
        picked = [
            shuffled(step["order_key"], (step["position"] + slots) % self.images, self.images)
            for step in self.steps(count)
        ]
        return np.array(picked, np.int32)


def _in_short(block: Block) -> str:
    if isinstance(block, Conv):
        return f"C{block.filters}k{block.kernel}{block.padding[0]}p{block.pool}{'n' * block.norm}"
    if isinstance(block, GlobalPool):
        return f"G{block.mode}"
    return f"D{block.units}" if isinstance(block, Dense) else f"W{block.kernel}"


_GREY = Shape(28, 28, 1)
_SMALL_RGB: list[Block] = [Conv(filters=32), Conv(filters=64), Conv(filters=128), Dense(units=128)]
SMALL = [
    Workload("paper-32", _GREY, PRESETS["paper"].blocks, 32),
    Workload("paper-128", _GREY, PRESETS["paper"].blocks, 128),
    Workload("paper-1024", _GREY, PRESETS["paper"].blocks, 1024),
    Workload("lenet-64", _GREY, PRESETS["lenet"].blocks, 64),
    Workload("sprint-256", _GREY, PRESETS["sprint"].blocks, 256),
    Workload("small-rgb-128", Shape(32, 32, 3), _SMALL_RGB, 128),
]
WIDE = [
    Workload("photo-32", Shape(128, 128, 3), PRESETS["photo"].blocks, 32),
    Workload("vgg-512", Shape(32, 32, 3), PRESETS["vgg"].blocks, 512),
    Workload("dense-1024", Shape(32, 32, 3), [Dense(units=4096)] * 2, 1024),
]


def commit_seed() -> int:
    """The start of the commit's hash, so that nobody can tune for the draw."""
    return int(subprocess.check_output(["git", "rev-parse", "HEAD"], text=True)[:8], 16)


def random_workloads(count: int, seed: int) -> list[Workload]:
    """Their batch sizes are spread over the whole range, evenly on a logarithmic scale."""
    generator = random.Random(seed)
    least, most = RANDOM_BATCHES
    workloads: list[Workload] = []
    while (index := len(workloads)) < count:
        batch_size = round(least * (most / least) ** ((index + generator.random()) / count))
        height, width = generator.sample(range(16, 49), 2)
        image = Shape(height, width, generator.choice([1, 3]))
        name = f"random{index + 1}-{batch_size}"
        workload = Workload(name, image, _random_blocks(generator), batch_size)
        if _is_small(workload):
            workloads.append(workload)
    return workloads


def _random_blocks(generator: random.Random) -> list[Block]:
    convs = [
        Conv(
            filters=generator.randint(10 << depth, 40 << depth),
            kernel=generator.choice([2, 3, 3, 3, 4, 5, 5, 7]),
            padding=generator.choice(["valid", "same"]),
            pool=generator.choice([1, 2, 2, 2, 3]),
        )
        for depth in range(generator.choice([1, 2, 2, 3, 3]))
    ]
    denses = [
        Dense(units=generator.randint(40, 500)) for _ in range(generator.choice([0, 1, 1, 2]))
    ]
    return [*convs, *denses]


def _is_small(workload: Workload) -> bool:
    try:
        parameters = workload.network.parameter_count
    except InvalidSpecError:
        return False
    return parameters <= RANDOM_PARAMETERS and RANDOM_GFLOP[0] <= workload.gflop <= RANDOM_GFLOP[1]


def random_wide_workloads(count: int, seed: int) -> list[Workload]:
    """Networks with norm on photos. Their arithmetic is spread evenly on a logarithmic scale."""
    generator = random.Random(seed)
    least, most = WIDE_GFLOP
    workloads: list[Workload] = []
    while (index := len(workloads)) < count:
        gflop = least * (most / least) ** ((index + generator.random()) / count)
        height, width = (generator.randint(*WIDE_SIDES) for _ in range(2))
        image, blocks = Shape(height, width, 3), _random_wide_blocks(generator, min(height, width))
        batch_size = round(gflop / Workload("", image, blocks, 1).gflop)
        if WIDE_BATCHES[0] <= batch_size <= WIDE_BATCHES[1]:
            workloads.append(Workload(f"wide{index + 1}-{batch_size}", image, blocks, batch_size))
    return workloads


def _random_wide_blocks(generator: random.Random, side: int) -> list[Block]:
    """Stages of one or two blocks, each about twice as wide as the last, down to a small map."""
    blocks: list[Block] = []
    for stage in range(math.ceil(math.log2(side / 7))):
        usual = min(32 << stage, 256)
        filters = generator.randint(usual * 5 // 8, usual * 3 // 2)
        for pool in generator.choice([[2], [2], [2, 1], [1, 2]]):
            kernel = generator.choice([3, 3, 3, 3, 3, 1, 5] if blocks else [3, 3, 5, 7])
            blocks.append(Conv(filters=filters, kernel=kernel, pool=pool, norm=True))
    return [*blocks, GlobalPool(mode=generator.choice(["max", "average"]))]
