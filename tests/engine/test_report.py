"""The report's figures, against scikit-learn's and SciPy's, and its warnings."""

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics

from convforge_engine.backend import Evaluation
from convforge_engine.data.dataset import Dataset, Split
from convforge_engine.report import MISTAKES, SplitReport, split_report


def report_of(labels, predictions, classes=("common", "rare"), losses=None, copies=None):
    count = len(labels)
    names = np.array([f"{index}.jpg" for index in range(count)])
    split = Split(np.zeros((count, 1, 1, 1), np.uint8), np.int32(labels), names)
    dataset = Dataset(tuple(classes), {"train": split, "validation": split})
    losses = np.ones(count) if losses is None else losses
    evaluation = Evaluation(np.int32(predictions), np.float32(losses))
    copies = np.zeros(count, bool) if copies is None else np.array(copies)
    return split_report(dataset, "validation", evaluation, copies)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(10))
def test_the_figures_match_other_libraries(seed):
    generator = np.random.default_rng(seed)
    count, classes = generator.integers(5, 300), np.arange(7)
    labels = generator.choice(7, count, p=[0.5, 0.3, 0, 0.1, 0.05, 0.03, 0.02])
    predictions = np.where(generator.random(count) < 0.6, labels, generator.integers(0, 5, count))

    report = report_of(labels, predictions, "abcdefg")

    matrix = metrics.confusion_matrix(labels, predictions, labels=classes)
    assert report.confusion == matrix.tolist()
    assert report.mix_ups[0].count == (matrix * (1 - np.eye(7))).max()
    for each in report.mix_ups:
        assert each.count == matrix["abcdefg".index(each.label), "abcdefg".index(each.predicted)]
    assert report.accuracy == metrics.accuracy_score(labels, predictions)
    assert report.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(labels, predictions)
    )
    expected = metrics.precision_recall_fscore_support(
        labels, predictions, labels=classes, zero_division=np.nan
    )
    for name, shares in zip(("precision", "recall"), expected, strict=False):
        found = np.array([getattr(each, name) for each in report.per_class], float)
        np.testing.assert_allclose(found, shares)
    for each in report.per_class:
        for trials, interval in (
            (each.examples, each.recall_interval),
            (each.predicted, each.precision_interval),
        ):
            wilson = trials and binomtest(each.correct, trials).proportion_ci(method="wilson")
            assert interval == (pytest.approx(wilson, abs=1e-6) if trials else None)
    assert SplitReport.model_validate_json(report.model_dump_json()) == report


def test_the_balanced_accuracys_interval_usually_holds_the_truth():
    generator, labels = np.random.default_rng(0), np.repeat([0, 1], [194, 6])
    held = []
    for _ in range(400):
        right = generator.random(200) < np.where(labels, 0.7, 0.9)
        low, high = report_of(labels, labels ^ ~right).balanced_accuracy_interval
        held.append(low <= 0.8 <= high)
    assert 0.92 < np.mean(held) < 1


def test_the_worst_mistakes_come_first_with_their_files():
    losses = np.arange(200) / 10
    report = report_of(np.arange(200) % 2, np.ones(200), losses=losses)
    assert [each.file for each in report.mistakes[:2]] == ["198.jpg", "196.jpg"]
    worst = report.mistakes[0]
    assert (worst.label, worst.predicted, len(report.mistakes)) == ("common", "rare", MISTAKES)
    assert worst.label_probability == pytest.approx(np.exp(-19.8))


UNEVEN = np.repeat([0, 1], [970, 30])


def test_a_model_that_ignores_the_rare_class_is_called_out():
    report = report_of(UNEVEN, np.zeros(1000))
    assert report.accuracy == report.baseline.accuracy == 0.97
    assert report.balanced_accuracy == report.baseline.balanced_accuracy == 0.5
    assert "not clearly better than guessing" in report.warnings[0]
    assert "never finds 'rare'" in report.warnings[1]


@pytest.mark.parametrize(("found", "warned"), [(1, True), (5, True), (15, False), (30, False)])
def test_a_few_lucky_finds_do_not_hide_a_useless_model(found, warned):
    assert bool(report_of(UNEVEN, np.arange(1000) >= 1000 - found).warnings) == warned


def test_classes_that_were_not_scored_are_named():
    [warning] = report_of([0, 1] * 10, [0, 1] * 10, "abcdefghij").warnings
    assert "no image of 'c', 'd', 'e', 'f', 'g' or 3 more" in warning


def test_copies_of_training_images_are_counted_and_discounted():
    labels, wrong = np.arange(100) % 2, np.arange(100) < 10
    [warning] = report_of(labels, labels ^ wrong, copies=np.arange(100) >= 50).warnings
    assert "50 of the 100" in warning
    assert "80.0%" in warning


def test_ten_thousand_classes_make_a_report_of_modest_size():
    labels = np.arange(20_000) // 2
    report = report_of(labels, np.roll(labels, 1), map(str, range(10_000)))
    assert report.confusion is None
    assert len(report.model_dump_json()) < 3e6
