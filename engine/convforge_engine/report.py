"""What a model gets right and wrong on images that it was not trained on."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from convforge_engine.backend import Evaluation
from convforge_engine.data.dataset import Dataset, Split, SplitName
from convforge_engine.records import Record

MISTAKES = 50
MIX_UPS = 20
MAX_MATRIX_CLASSES = 1000
NAMES_IN_A_WARNING = 5
WEAK = 1.25  # a balanced accuracy under this many times a guess's gets a warning
Z = 1.959964  # standard deviations that hold 95% of a normal distribution

Interval = tuple[float, float]


class Baseline(Record):
    """What always guessing the split's commonest class scores."""

    label: str
    accuracy: float
    balanced_accuracy: float


class ClassFigures(Record):
    label: str
    examples: int
    """Images of this class."""
    predicted: int
    """Images that the model put in this class."""
    correct: int
    precision: float | None
    """`correct / predicted`."""
    precision_interval: Interval | None
    recall: float | None
    """`correct / examples`."""
    recall_interval: Interval | None


class MixUp(Record):
    label: str
    predicted: str
    count: int


class Mistake(Record):
    file: str
    """Its name in the upload, or its row for an image from an array."""
    index: int
    """The image's place in the scored split."""
    label: str
    predicted: str
    label_probability: float
    """What the model gave the right class."""


class SplitReport(Record):
    """Shares run from 0 to 1, and intervals are 95% ones."""

    split: SplitName
    size: int
    classes: tuple[str, ...]
    accuracy: float
    accuracy_interval: Interval
    balanced_accuracy: float
    """The mean recall of the classes that the split has."""
    balanced_accuracy_interval: Interval
    baseline: Baseline
    per_class: list[ClassFigures]
    confusion: list[list[int]] | None
    """Counts of images, as [true class][predicted class]. Null for over 1,000 classes."""
    mix_ups: list[MixUp]
    """The largest counts off the matrix's diagonal, in falling order."""
    mistakes: list[Mistake]
    """The worst first."""
    warnings: list[str]
    """Reasons not to trust the model, or these figures."""


class Report(SplitReport):
    format_version: Literal[1] = 1
    test: SplitReport | None = None
    """Where the job has a test split beside its validation split."""


def class_mean(labels: NDArray[np.int32], values: NDArray[np.float32 | np.bool_]) -> float:
    """The mean in which every class that is present counts alike."""
    counts = np.bincount(labels)
    return float(np.mean(np.bincount(labels, values)[counts > 0] / counts[counts > 0]))


def split_report(
    dataset: Dataset, name: SplitName, evaluation: Evaluation, copies: NDArray[np.bool_]
) -> SplitReport:
    """`copies` marks the split's images that are among the training images too."""
    split, classes = dataset.splits[name], dataset.classes
    right = evaluation.predictions == split.labels
    cells = split.labels.astype(np.int64) * len(classes) + evaluation.predictions
    examples, predicted, correct = (
        np.bincount(labels, minlength=len(classes)).tolist()
        for labels in (split.labels, evaluation.predictions, split.labels[right])
    )
    per_class = list(map(_class_figures, classes, examples, predicted, correct))
    commonest = max(per_class, key=lambda figures: figures.examples)
    balanced_accuracy = class_mean(split.labels, right)
    report = SplitReport(
        split=name,
        size=len(split),
        classes=classes,
        accuracy=float(right.mean()),
        accuracy_interval=_wilson(int(right.sum()), len(split)),
        balanced_accuracy=balanced_accuracy,
        balanced_accuracy_interval=_mean_recall_interval(per_class, balanced_accuracy),
        baseline=Baseline(
            label=commonest.label,
            accuracy=commonest.examples / len(split),
            balanced_accuracy=1 / np.count_nonzero(examples),
        ),
        per_class=per_class,
        confusion=_confusion(cells, len(classes)),
        mix_ups=_mix_ups(cells[~right], classes),
        mistakes=_mistakes(split, classes, evaluation, np.flatnonzero(~right)),
        warnings=[],
    )
    return report.model_copy(update={"warnings": _warnings(report, right, copies)})


def _class_figures(label: str, examples: int, predicted: int, correct: int) -> ClassFigures:
    return ClassFigures(
        label=label,
        examples=examples,
        predicted=predicted,
        correct=correct,
        precision=correct / predicted if predicted else None,
        precision_interval=_wilson(correct, predicted) if predicted else None,
        recall=correct / examples if examples else None,
        recall_interval=_wilson(correct, examples) if examples else None,
    )


def _wilson(hits: int, trials: int) -> Interval:
    """Wilson's score interval, which holds for few trials and for shares near 0 and 1."""
    reach = Z * (hits * (trials - hits) / trials + Z**2 / 4) ** 0.5
    low, high = ((hits + Z**2 / 2 + side) / (trials + Z**2) for side in (-reach, reach))
    return (low if hits else 0.0, high if hits < trials else 1.0)


def _mean_recall_interval(per_class: Sequence[ClassFigures], mean: float) -> Interval:
    """Squares and adds the distances from each recall to its interval's ends."""
    distances = [
        (each.recall - each.recall_interval[0], each.recall_interval[1] - each.recall)
        for each in per_class
        if each.recall is not None and each.recall_interval
    ]
    below, above = np.linalg.norm(distances, axis=0) / len(distances)
    return (mean - below, mean + above)


def _confusion(cells: NDArray[np.int64], side: int) -> list[list[int]] | None:
    if side > MAX_MATRIX_CLASSES:
        return None
    rows: list[list[int]] = np.bincount(cells, minlength=side**2).reshape(side, side).tolist()
    return rows


def _mix_ups(wrong_cells: NDArray[np.int64], classes: Sequence[str]) -> list[MixUp]:
    cells, counts = np.unique(wrong_cells, return_counts=True)
    rows, columns = np.divmod(cells, len(classes))
    return [
        MixUp(label=classes[rows[at]], predicted=classes[columns[at]], count=counts[at])
        for at in np.argsort(-counts, kind="stable")[:MIX_UPS]
    ]


def _mistakes(
    split: Split, classes: Sequence[str], evaluation: Evaluation, wrong: NDArray[np.intp]
) -> list[Mistake]:
    worst = wrong[np.argsort(-evaluation.losses[wrong], kind="stable")[:MISTAKES]]
    return [
        Mistake(
            file=split.name(index),
            index=index,
            label=classes[split.labels[index]],
            predicted=classes[evaluation.predictions[index]],
            label_probability=np.exp(-evaluation.losses[index]),
        )
        for index in worst.tolist()
    ]


def _warnings(
    report: SplitReport, right: NDArray[np.bool_], copies: NDArray[np.bool_]
) -> list[str]:
    guess, per_class, warnings = report.baseline, report.per_class, []
    present = [each for each in per_class if each.examples]
    unsure = report.balanced_accuracy_interval[0] <= guess.balanced_accuracy
    if len(present) > 1 and (unsure or report.balanced_accuracy < WEAK * guess.balanced_accuracy):
        warnings.append(
            f"The model is not clearly better than guessing: its balanced accuracy is "
            f"{report.balanced_accuracy:.1%}. Always answering {guess.label!r} gives "
            f"{guess.balanced_accuracy:.1%}, and an accuracy of {guess.accuracy:.1%}."
        )
    if missed := [each for each in present if not each.correct]:
        warnings.append(f"The model never finds {_listed(missed)} in the {report.split} split.")
    if absent := [each for each in per_class if not each.examples]:
        warnings.append(
            f"The {report.split} split has no image of {_listed(absent)}, so the score says "
            "nothing about finding that. Add images."
        )
    if copies.any():
        rest = "" if copies.all() else f" On the others it is {right[~copies].mean():.1%}."
        warnings.append(
            f"The training split has copies of {copies.sum():,} of the {report.size:,} "
            f"{report.split} images, which flatters the accuracy.{rest}"
        )
    return warnings


def _listed(classes: Sequence[ClassFigures]) -> str:
    names = [repr(each.label) for each in classes[:NAMES_IN_A_WARNING]]
    if len(classes) > len(names):
        names.append(f"{len(classes) - len(names):,} more")
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
