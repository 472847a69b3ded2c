"""The table of steps, and the random numbers that follow from it."""

import numpy as np
import pytest

from convforge_engine.randomness import (
    augmentation,
    draw,
    dropout_keeps,
    fill_evenly,
    shuffled,
    uniform,
)
from convforge_engine.schedule import Schedule
from convforge_engine.spec import Augment, Optimizer, TrainingSpec


def schedule(**fields):
    """Two epochs of three steps."""
    optimizer = Optimizer(learning_rate=1.0)
    return Schedule(TrainingSpec(epochs=2, batch_size=4, seed=7, optimizer=optimizer, **fields), 10)


def test_each_epoch_has_its_own_order_and_each_step_its_own_noise():
    steps = schedule().steps(0, 6)
    assert steps["position"].tolist() == [0, 4, 8, 0, 4, 8]
    assert len(set(steps["order_key"][:3])) == 1
    assert len(set(steps["order_key"])) == 2
    assert len(set(steps["noise_key"])) == 6


def test_steps_can_start_anywhere():
    assert np.array_equal(schedule().steps(2, 5), schedule().steps(0, 6)[2:5])


@pytest.mark.parametrize(
    ("warmup", "decay", "rates"),
    [
        (0.33, "linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (0.5, "cosine", [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
        (0.0, "none", [1] * 6),
        (1.0, "linear", np.arange(1, 7) / 6),
    ],
)
def test_the_learning_rate_rises_then_falls(warmup, decay, rates):
    assert schedule(warmup=warmup, decay=decay).steps(0, 6)["learning_rate"] == pytest.approx(rates)


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1438, 60_000])
def test_an_order_holds_every_image_once(count):
    order = shuffled(5, np.arange(count), count)
    assert np.array_equal(np.sort(order), np.arange(count))
    assert np.array_equal(shuffled(5, np.arange(count)[count // 2 :], count), order[count // 2 :])


def test_an_order_mixes_a_sorted_dataset():
    batches = shuffled(9, np.arange(60_000), 60_000).reshape(-1, 100) // 6000
    counts = np.array([np.bincount(batch, minlength=10) for batch in batches])
    assert counts.var() == pytest.approx(100 * 0.1 * 0.9, rel=0.1)  # as for independent draws


def test_draws_are_uniform_and_differ_between_keys():
    first, second = (uniform(draw(0, key), np.arange(100_000)) for key in (0, 1))
    assert 0 <= first.min() <= first.max() < 1
    assert np.histogram(first, 10)[0] == pytest.approx([10_000] * 10, rel=0.04)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.01


def test_a_long_fill_gives_the_same_numbers_as_single_draws():
    values = np.empty(100_000, np.float32)
    fill_evenly(values, 7, 0.3)
    assert np.array_equal(values, 0.3 * (2 * uniform(7, np.arange(len(values))) - 1))


def test_augmentation_uses_every_shift_and_mirroring_evenly():
    slots, step = np.arange(50_000), {"noise_key": 3, "flip_turn": 0}
    rows, columns, mirrored, *_ = augmentation(Augment(shift=2, flip=True), step, slots, slots)
    kinds, counts = np.unique(np.stack([rows, columns, mirrored]), axis=1, return_counts=True)
    assert (kinds.min(), kinds.max()) == (-2, 2)
    assert counts == pytest.approx([1000] * 50, rel=0.15)


def test_an_image_is_mirrored_in_every_other_epoch_and_jitter_fills_its_range():
    augment, images = Augment(flip=True, brightness=0.5, contrast=0.2), np.arange(1000)
    steps = Schedule(TrainingSpec(seed=4, batch_size=1000), len(images)).steps(0, 2)
    first, second = (augmentation(augment, step, images, images) for step in steps)
    assert np.array_equal(first.mirrored, ~second.mirrored)
    assert (first.gains.min(), first.gains.max()) == pytest.approx((0.8, 1.2), abs=0.01)
    assert (first.lifts.min(), first.lifts.max()) == pytest.approx((-0.5, 0.5), abs=0.01)


def test_dropout_keeps_its_share_whatever_slots_are_asked_for():
    keeps = dropout_keeps(3, 1, np.arange(200), units=300, rate=0.25)
    assert keeps.mean() == pytest.approx(0.75, abs=0.01)
    assert np.array_equal(dropout_keeps(3, 1, [150], 300, 0.25)[0], keeps[150])
    assert not np.array_equal(dropout_keeps(3, 2, np.arange(200), 300, 0.25), keeps)
