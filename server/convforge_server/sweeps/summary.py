"""What a sweep's runs say: each setting's mean and interval, and which setting is best."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convforge_engine.data.dataset import SplitName
from convforge_engine.report import Interval
from convforge_server.records import Status
from convforge_server.sweeps.grid import in_words
from convforge_server.sweeps.records import Metric, SettingRow, Values, Verdict

OTHER_IMAGES = {"dataset", "validation_fraction", "parent"}  # these change what is scored


class Run(NamedTuple):
    """Its figures are None unless it succeeded."""

    setting: int
    seed: int
    status: Status
    accuracy: float
    balanced_accuracy: float
    test_accuracy: float | None
    train_seconds: float
    split: SplitName | None
    split_size: int
    error: dict[str, Any] | None


def summarise(
    settings: Sequence[Values], seeds: int, runs: Sequence[Run], metric: Metric, *, ended: bool
) -> tuple[list[SettingRow], Verdict | None]:
    """`runs` are those that have ended, of `seeds` for each setting."""
    groups: list[list[Run]] = [[] for _ in settings]
    for run in runs:
        groups[run.setting].append(run)
    scores = _comparable_scores(groups, metric) if ended and len(settings) > 1 else {}
    means = {setting: round(_mean(each) or 0, 12) for setting, each in scores.items()}
    falling = sorted(means.values(), reverse=True)
    ranks = {setting: 1 + falling.index(mean) for setting, mean in means.items()}
    rows = [
        _row(setting, values, seeds, groups[setting], ranks.get(setting))
        for setting, values in enumerate(settings)
    ]
    if not any(means.values()):
        return rows, None
    leaders = [rows[setting] for setting in sorted(ranks, key=ranks.__getitem__)[:2]]
    images = min(run.split_size for run in runs if run.status == "succeeded")
    verdict = _verdict(leaders, scores, images, metric)
    notes = _notes(rows, len(scores[verdict.best]))
    return rows, verdict.model_copy(update={"message": " ".join([verdict.message, *notes])})


def _row(
    setting: int, values: Values, seeds: int, runs: Sequence[Run], rank: int | None
) -> SettingRow:
    succeeded = [run for run in runs if run.status == "succeeded"]
    errors = [run.error for run in runs if run.status == "failed"]
    accuracies = [run.accuracy for run in succeeded]
    balanced = [run.balanced_accuracy for run in succeeded]
    return SettingRow(
        setting=setting,
        values=values,
        runs=seeds,
        succeeded=len(succeeded),
        failed=len(errors),
        cancelled=sum(run.status == "cancelled" for run in runs),
        accuracy=_mean(accuracies),
        deviation=_deviation(accuracies),
        interval=_interval(accuracies),
        balanced_accuracy=_mean(balanced),
        balanced_interval=_interval(balanced),
        test_accuracy=_mean([r.test_accuracy for r in succeeded if r.test_accuracy is not None]),
        train_seconds=_mean([run.train_seconds for run in succeeded]),
        rank=rank,
        error=errors[0] if errors else None,
    )


def _comparable_scores(groups: Sequence[Sequence[Run]], metric: Metric) -> dict[int, list[float]]:
    """Each setting's score for the same seeds: those cancelled in none. A failure scores 0.

    A setting with no run that succeeded is left out.
    """
    by_seed = {
        setting: {
            run.seed: getattr(run, metric) or 0.0 for run in runs if run.status != "cancelled"
        }
        for setting, runs in enumerate(groups)
        if any(run.status == "succeeded" for run in runs)
    }
    seeds = set.intersection(*map(set, by_seed.values())) if by_seed else set()
    return {key: [each[seed] for seed in seeds] for key, each in by_seed.items() if seeds}


def _verdict(
    leaders: Sequence[SettingRow], scores: dict[int, list[float]], images: int, metric: Metric
) -> Verdict:
    """A paired test, since a seed gives every setting the same order of images."""
    if len(leaders) == 1:
        message = f"Only {in_words(leaders[0].values)} has a run that succeeded."
        return Verdict(best=leaders[0].setting, message=message)
    best, second = leaders
    leads = np.subtract(scores[best.setting], scores[second.setting]).tolist()
    # Scores move in steps of one image, so a few seeds can agree exactly by chance.
    interval = _interval(leads, lowest=-1, least_deviation=1 / images)
    lead, clear = max(_mean(leads) or 0, 0), interval is not None and interval[0] > 0
    first, other = in_words(best.values), in_words(second.values)
    size = f"{100 * lead:z.3f} points of {metric.replace('_', ' ')}"
    if interval:
        size += f" (95% interval {100 * interval[0]:z.3f} to {100 * interval[1]:z.3f})"
    if clear:
        message = f"The best is {first}. It leads {other} by {size}."
    else:
        message = f"The best two cannot be told apart: {first} leads {other} by {size}"
        message += ". More seeds may separate them." if interval else ", on one seed. Use more."
    return Verdict(
        best=best.setting,
        runner_up=second.setting,
        clear=clear,
        difference=lead,
        interval=interval,
        message=message,
    )


def _notes(rows: Sequence[SettingRow], seeds: int) -> list[str]:
    notes = []
    if any(row.failed and row.rank for row in rows):
        notes.append("A failed run counts as 0.")
    if seeds < rows[0].runs:
        notes.append(f"Only {seeds:,} of the {rows[0].runs:,} seeds ran to the end in all.")
    if any(row.values.get(key) != rows[0].values.get(key) for row in rows for key in OTHER_IMAGES):
        notes.append("The settings may have been scored on different images.")
    return notes


def _mean(values: Sequence[float]) -> float | None:
    return math.fsum(values) / len(values) if values else None


def _deviation(values: Sequence[float]) -> float | None:
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def _interval(
    values: Sequence[float], lowest: float = 0, least_deviation: float = 0
) -> Interval | None:
    """Student's, for the mean of values that lie between `lowest` and 1."""
    mean, deviation = _mean(values), _deviation(values)
    if mean is None or deviation is None:
        return None
    from scipy.special import stdtrit  # the server starts sooner without it

    error = max(deviation, least_deviation) / math.sqrt(len(values))
    reach = float(stdtrit(len(values) - 1, 0.975)) * error
    return max(mean - reach, lowest), min(mean + reach, 1)
