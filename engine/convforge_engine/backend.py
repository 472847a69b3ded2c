"""What the training loop needs from a CPU or a GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data.dataset import Dataset, SplitName
from convforge_engine.network import Floats, Network
from convforge_engine.schedule import Steps
from convforge_engine.spec import TrainingSpec

ADAM_EPSILON = 1e-8
MUON_EPSILON = 1e-12
MUON_ROUNDS = 3
MUON_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of X, A X and A A X, where A is X times X'
MAX_WEIGHT_RATIO = 100  # between two classes; more would overflow a GPU's 16-bit gradients


def class_weights(spec: TrainingSpec, dataset: Dataset) -> Floats:
    """One for each class, with a mean of 1 over the training images.

    An image's loss and its logits' gradient are both multiplied by its label's weight. Their sums
    are still divided by the batch size.
    """
    if spec.class_weights == "none":
        return np.ones(len(dataset.classes), np.float32)
    counts = np.bincount(dataset.splits["train"].labels, minlength=len(dataset.classes))
    weights = 1 / np.maximum(counts, counts.max() / MAX_WEIGHT_RATIO)
    return np.asarray(weights / np.average(weights, weights=counts), np.float32)


@dataclass(frozen=True)
class State:
    """All that training changes, in the network's flat layout."""

    parameters: Floats
    first_moment: Floats  # SGD's and Muon's velocity
    second_moment: Floats  # stays zero but under AdamW

    @classmethod
    def starting_at(cls, parameters: Floats) -> "State":
        # Unlike `zeros_like`, this leaves the pages untouched.
        return cls(parameters, *(np.zeros(len(parameters), parameters.dtype) for _ in range(2)))


@dataclass(frozen=True)
class StepsDone:
    loss: float  # the mean over these steps' images, with label smoothing and class weights
    seconds: float


@dataclass(frozen=True)
class Evaluation:
    """One entry for each image of a split."""

    predictions: NDArray[np.int32]
    losses: Floats  # plain cross-entropy: no smoothing


class Backend(Protocol):
    """One job's network on one device. Nothing else may be called while steps are under way."""

    def start_steps(self, steps: Steps) -> Callable[[], StepsDone]:
        """Returns a function that waits for the steps. A GPU works in the meantime."""

    def evaluate(self, split: SplitName, all_views: bool = False) -> Evaluation:
        """With `all_views`, from the mean logits of the spec's `test_augment`."""

    def get_state(self) -> State:
        """A copy, which later steps leave alone."""

    def get_parameters(self) -> Floats:
        """The same for the parameters alone."""

    def set_state(self, state: State) -> None: ...


class Device(Protocol):
    """Outlives jobs, and keeps what makes the next one start quickly."""

    @property
    def name(self) -> str:
        """The hardware, such as `NVIDIA H100 80GB HBM3` or `AMD EPYC, 2 threads`."""

    def open(
        self, network: Network, spec: TrainingSpec, dataset: Dataset
    ) -> AbstractContextManager[Backend]:
        """Sets up a job, whose memory is freed on leaving. Call `set_state` first."""
