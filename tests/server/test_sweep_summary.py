"""What a sweep's summary says of given runs."""

import numpy as np
import pytest
from scipy import stats

from convforge_server.sweeps.summary import Run, summarise

ERROR = {"code": "diverged", "message": "It diverged."}


def run(setting, seed, outcome):
    if isinstance(outcome, str):
        return Run(setting, seed, outcome, *[None] * 6, ERROR if outcome == "failed" else None)
    return Run(setting, seed, "succeeded", outcome, 1 - outcome, None, 1, "validation", 1000, None)


def summary(*outcomes, metric="accuracy", ended=True, field="epochs"):
    """Takes each setting's accuracies or statuses, by seed."""
    runs = [run(n, seed, each) for n, row in enumerate(outcomes) for seed, each in enumerate(row)]
    settings = [{field: n} for n in range(len(outcomes))]
    return summarise(settings, len(outcomes[0]), runs, metric, ended=ended)


def test_intervals_are_students_and_the_lead_is_paired():
    first, second = [0.80, 0.90, 0.85, 0.70], [0.82, 0.93, 0.87, 0.725]
    rows, verdict = summary(first, second)
    assert rows[0].accuracy == pytest.approx(np.mean(first))
    assert rows[0].deviation == pytest.approx(stats.tstd(first))
    assert rows[0].interval == pytest.approx(stats.ttest_1samp(first, 0).confidence_interval())
    assert verdict.interval == pytest.approx(stats.ttest_rel(second, first).confidence_interval())
    assert ([row.rank for row in rows], verdict.best, verdict.clear) == ([2, 1], 1, True)


@pytest.mark.parametrize("settings", [2, 8])
def test_settings_that_are_alike_are_rarely_told_apart(settings):
    noise = np.random.default_rng(1).normal(0.9, 0.01, (300, settings, 5)).tolist()
    assert np.mean([summary(*each)[1].clear for each in noise]) < 0.08


@pytest.mark.parametrize(
    "outcomes", [([0.9], [0.5]), ([0.901, 0.901], [0.9, 0.9]), ([0.9, 0.8], [0.9, 0.8])]
)
def test_one_seed_one_image_or_a_tie_decides_nothing(outcomes):
    verdict = summary(*outcomes)[1]
    assert not verdict.clear
    assert "cannot be told apart" in verdict.message


def test_survivors_alone_do_not_win():
    rows, verdict = summary([0.99, "failed", 0.99], [0.9, 0.91, 0.92], ["failed"] * 3)
    assert [(row.rank, row.failed) for row in rows] == [(2, 1), (1, 0), (None, 3)]
    assert (rows[0].accuracy, rows[2].accuracy, rows[2].error.code) == (0.99, None, "diverged")
    assert "A failed run counts as 0" in verdict.message


def test_settings_are_compared_on_the_seeds_that_all_have():
    rows, verdict = summary([0.9, 0.8, "cancelled"], [0.91, 0.81, 0.1])
    assert [row.rank for row in rows] == [2, 1]
    assert "Only 2 of the 3 seeds" in verdict.message


def test_nothing_is_ranked_early_alone_or_without_a_success():
    for rows, verdict in (
        summary([0.9], [0.8], ended=False),
        summary([0.9, 0.8]),
        summary(["failed"], ["cancelled"]),
        summary([0.9, "cancelled"], ["cancelled", 0.8]),
    ):
        assert verdict is None
        assert not any(row.rank for row in rows)


def test_uneven_classes_rank_by_balanced_accuracy_and_other_images_are_noted():
    verdict = summary([0.9, 0.9], [0.6, 0.6], metric="balanced_accuracy", field="dataset")[1]
    assert verdict.best == 1
    assert "different images" in verdict.message
