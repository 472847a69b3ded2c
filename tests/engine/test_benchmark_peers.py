"""The benchmarks' peers train the very network that we do."""

from contextlib import ExitStack

import pytest

from benchmarks.contenders import CHECKED_STEPS, OURS, check_losses, create
from benchmarks.workloads import Workload, random_wide_workloads, random_workloads
from convforge_engine.data.dataset import Shape
from convforge_engine.spec import Conv, Dense, GlobalPool

BLOCKS = [
    Conv(filters=5, kernel=4, pool=3),
    Conv(filters=7, padding="valid", pool=1, norm=True),
    GlobalPool(),
    Dense(units=9),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("peer", ["torch-graph", "jax", "jax-window"])
def test_a_peer_gives_our_losses_in_float32(peer):
    library = peer.split("-")[0]
    pytest.importorskip(library, reason=f"{library} is not installed")
    workload = Workload("odd", Shape(16, 20, 2), BLOCKS, batch_size=6)
    with ExitStack() as stack:
        ours, theirs = (create(n, workload, "cpu", CHECKED_STEPS, stack) for n in (OURS, peer))
        assert theirs.warm_up() == pytest.approx(ours.warm_up(), rel=1e-5)


@pytest.mark.parametrize("losses", [[2.1, 2.0], [2.0, float("nan")]])
def test_other_losses_are_refused(losses):
    with pytest.raises(ValueError, match="not the CPU back end's"):
        check_losses(losses, [2.0, 2.0])


def test_a_draw_follows_its_seed_and_spans_the_batch_sizes():
    drawn = random_workloads(10, seed=1)
    assert drawn == random_workloads(10, seed=1) != random_workloads(10, seed=2)
    assert 8 <= drawn[0].batch_size < 16
    assert 1000 < drawn[-1].batch_size <= 2000
    assert all(workload.image.height != workload.image.width for workload in drawn)


def test_a_wide_draw_follows_its_seed_and_spans_the_arithmetic():
    drawn = random_wide_workloads(5, seed=1)
    assert drawn == random_wide_workloads(5, seed=1) != random_wide_workloads(5, seed=2)
    assert 9 < drawn[0].gflop < 23
    assert 220 < drawn[-1].gflop < 520
    assert all(workload.network.has_norm for workload in drawn)
