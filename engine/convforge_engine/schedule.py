"""Everything that changes from one training step to the next, as a table both back ends read."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from convforge_engine.randomness import Purpose, draw
from convforge_engine.spec import TrainingSpec

NORM_IMAGES = 2500  # about how many recent images a running mean stands for

# Laid out as `Step` in cuda/kernels/types.cuh.
STEP = np.dtype(
    [
        # Slot s of the batch holds image `shuffled(order_key, (position + s) % count, count)`,
        # so an epoch's last batch is filled from the start of its order.
        ("position", np.uint32),
        ("order_key", np.uint32),
        ("noise_key", np.uint32),  # for augmentation and dropout
        ("learning_rate", np.float32),
        ("first_correction", np.float32),  # AdamW multiplies its two moments by these
        ("second_correction", np.float32),
        ("flip_turn", np.uint32),  # rises by one each epoch
        ("norm_rate", np.float32),  # how far running means and variances move to the batch's
    ]
)
Steps = NDArray[np.void]


@dataclass(frozen=True)
class Schedule:
    spec: TrainingSpec
    train_count: int

    @property
    def epoch_steps(self) -> int:
        return math.ceil(self.train_count / self.spec.batch_size)

    @property
    def total_steps(self) -> int:
        return self.epoch_steps * self.spec.epochs

    def steps(self, start: int, stop: int) -> Steps:
        """Rows for steps `start` to `stop`, counted from 0 over the whole job."""
        spec, numbers = self.spec, np.arange(start, stop)
        epochs, batches = np.divmod(numbers, self.epoch_steps)
        table = np.empty(len(numbers), STEP)
        table["position"] = batches * spec.batch_size
        table["order_key"] = draw(draw(spec.seed, Purpose.ORDER), epochs)
        table["noise_key"] = draw(draw(spec.seed, Purpose.NOISE), numbers)
        table["learning_rate"] = spec.optimizer.learning_rate * self._share_of_peak(numbers)
        table["first_correction"] = 1 / (1 - spec.optimizer.momentum ** (numbers + 1))
        table["second_correction"] = 1 / (1 - spec.optimizer.beta2 ** (numbers + 1))
        table["flip_turn"] = spec.seed % 2 + epochs
        table["norm_rate"] = np.maximum(
            1 / (numbers + 1), np.clip(spec.batch_size / NORM_IMAGES, 0.1, 0.5)
        )
        return table

    def _share_of_peak(self, numbers: NDArray[np.int64]) -> NDArray[np.float64]:
        rising = round(self.spec.warmup * self.total_steps)
        fallen = (numbers - rising) / max(1, self.total_steps - rising)
        match self.spec.decay:
            case "linear":
                falling = 1 - fallen
            case "cosine":
                falling = (1 + np.cos(np.pi * fallen)) / 2
            case "none":
                falling = np.ones(len(numbers))
        return np.where(numbers < rising, (numbers + 1) / max(1, rising), falling)
