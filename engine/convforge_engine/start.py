"""What a job starts from: the images that it trains and is scored on, and its first weights."""

from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from convforge_engine.checkpoint import TrainedModel
from convforge_engine.data.dataset import Dataset, Digests, Normalisation, Split, SplitName
from convforge_engine.data.holdout import for_scoring
from convforge_engine.errors import InvalidSpecError
from convforge_engine.network import Floats, Network
from convforge_engine.spec import TrainingSpec

Copies = dict[SplitName, NDArray[np.bool_]]

# Sorting and searching 60,000 digests takes milliseconds, which a job on a GPU would notice.
_sorted: WeakKeyDictionary[Split, Digests] = WeakKeyDictionary()
_copies: WeakKeyDictionary[Dataset, Copies] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class _Continued(Dataset):
    """Keeps the input scale that the parent's weights expect."""

    inherited: Normalisation = field(kw_only=True)

    @cached_property
    def normalisation(self) -> Normalisation:
        return self.inherited


def job_dataset(spec: TrainingSpec, dataset: Dataset, parent: TrainedModel | None) -> Dataset:
    """Scores no image that the parent trained on."""
    if parent is None:
        return for_scoring(dataset, spec.validation_fraction)
    if parent.trained_on is None:
        raise InvalidSpecError(
            "parent",
            "This model does not record which images it was trained on, so a score could not be "
            "trusted. Start from a job's own model, not from an export.",
        )
    scored = for_scoring(dataset, spec.validation_fraction, parent.trained_on)
    return _Continued(
        scored.classes, scored.splits, scored.held_out, inherited=parent.normalisation
    )


def first_parameters(
    network: Network, seed: int, classes: tuple[str, ...], parent: TrainedModel | None
) -> Floats:
    """A parent's classifier carries over by class name; other classes start anew."""
    parameters = network.initial_parameters(seed)
    if parent is None:
        return parameters
    new, old = network.layers[-1], parent.network.layers[-1]
    parameters[: new.offset] = parent.parameters[: old.offset]
    known = {name: index for index, name in enumerate(parent.classes)}
    for index, name in enumerate(classes):
        if name in known:
            new.weights(parameters)[index] = old.weights(parent.parameters)[known[name]]
            new.biases(parameters)[index] = old.biases(parent.parameters)[known[name]]
    return parameters


def trained_on(dataset: Dataset, parent: TrainedModel | None = None) -> Digests:
    """Sorted, and each once."""
    split = dataset.splits["train"]
    if split not in _sorted:
        _sorted[split] = np.unique(split.digests)
    if parent is None or parent.trained_on is None:
        return _sorted[split]
    return np.union1d(_sorted[split], parent.trained_on)


def copies(dataset: Dataset) -> Copies:
    """Which images of the other splits are training images too."""
    if dataset not in _copies:
        _copies[dataset] = {
            name: np.isin(split.digests, trained_on(dataset))
            for name, split in dataset.splits.items()
            if name != "train"
        }
    return _copies[dataset]
