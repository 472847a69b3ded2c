"""Every kernel against NumPy, on a GPU where there is one and on the emulator everywhere."""

import random
from dataclasses import dataclass
from itertools import product

import pytest

from convforge_engine.cuda.candidates import candidates_for
from convforge_engine.cuda.tiler import Tiler
from convforge_engine.cuda.tiles import GradientTiling
from convforge_engine.cuda.trainer import Trainer
from convforge_engine.data.dataset import Shape
from convforge_engine.network import build_network
from convforge_engine.presets import PRESETS
from convforge_engine.spec import Conv, Dense, GlobalPool, Optimizer, TrainingSpec
from tests.engine.cuda.reference import StepCheck
from tests.engine.random_networks import Case, random_case, random_dataset


@dataclass(frozen=True)
class AnyTiling(Tiler):
    """The rules would choose few of the legal tilings for networks as small as the tests'."""

    chooser: random.Random
    warpgroups: bool

    def updates_at_once(self, convolution):
        """As in the rule, not with many pixels: one block's sum of them all would drift."""
        return self.chooser.random() < 0.5 and convolution.pixels <= 4096

    def worth_launches(self, tilings):
        return True

    def faster_kind(self, by_warps, by_warpgroups):
        possible = self.warpgroups and len(candidates_for(by_warpgroups).workers)
        return by_warpgroups if possible else by_warps

    def choose(self, blank):
        candidates = candidates_for(blank)
        return candidates.pick(self.chooser.randrange(len(candidates.workers)))


class RaggedTiling(AnyTiling):
    """Where it can, the last slice of channels is short, and a warp has two filter columns."""

    def choose(self, blank):
        candidates = candidates_for(blank)
        if isinstance(blank, GradientTiling):
            ragged = blank.convolution.input.groups % candidates.groups > 0
            ragged &= candidates.groups % candidates.warp_items > 0
            if ragged.any():
                return candidates.pick(self.chooser.choice(ragged.nonzero()[0]))
        return super().choose(blank)


def fixed_case(blocks, image, classes, batch_size):
    spec = TrainingSpec(model=blocks, batch_size=batch_size, epochs=20, seed=1)
    dataset = random_dataset(Shape(*image), classes, batch_size + 3, 5)
    return Case(build_network(blocks, Shape(*image), classes), spec, dataset)


def check_step(device, case, tiling_seed=None, warpgroups=False, kind=AnyTiling):
    tiler = Tiler(device.target, device.cache)
    if tiling_seed is not None:
        case = case.with_spec(class_weights="balanced")
        tiler = kind(device.target, device.cache, random.Random(tiling_seed), warpgroups)
    with device.job() as job:
        trainer = Trainer(job, tiler, case.network, case.spec, case.dataset)
        StepCheck(case, job, trainer).run()


GPU_SIZES = {"largest_side": 36, "most_filters": 70, "largest_batch": 150}
LARGE = {
    "paper": (PRESETS["paper"].blocks, (28, 28, 1), 10, 128),
    "many images": (PRESETS["sprint"].blocks, (28, 28, 1), 10, 1001),
    "many classes": ([Conv(filters=9), Dense(units=70)], (9, 7, 3), 1000, 21),
    "many features": ([Conv(filters=33, pool=1)], (23, 21, 1), 4, 9),
    "photo": ([Conv(filters=24, kernel=7), Conv(filters=40, pool=3)], (130, 97, 3), 5, 3),
    "wide": ([Conv(filters=200, pool=1), Conv(filters=300, kernel=5)], (9, 11, 3), 3, 17),
    "wide normed": (
        [
            Conv(filters=24, pool=1, norm=True),
            Conv(filters=72, norm=True),
            Conv(filters=200, norm=True),
            GlobalPool(),
        ],
        (32, 30, 3),
        10,
        99,
    ),
    "wide dense": ([Dense(units=3000, dropout=0.5), Dense(units=1500)], (17, 19, 3), 100, 70),
}


@pytest.mark.parametrize("warpgroups", [False, True])
@pytest.mark.parametrize(
    ("rich", "seed"), [*product([False], range(4)), *product([True], (1, 2, 7))]
)
def test_emulated_kernels_match_numpy(emulated_gpu, seed, rich, warpgroups):
    check_step(emulated_gpu, random_case(seed + 2 * warpgroups, rich=rich), seed, warpgroups)


@pytest.mark.parametrize("name", ["many classes", "many features"])
def test_emulated_kernels_match_numpy_with_a_large_classifier(emulated_gpu, name):
    check_step(emulated_gpu, fixed_case(*LARGE[name]))


@pytest.mark.parametrize("warpgroups", [False, True])
def test_emulated_kernels_match_numpy_with_a_short_last_slice(emulated_gpu, warpgroups):
    case = fixed_case([Conv(filters=72, pool=1), Conv(filters=20)], (6, 6, 1), 3, 4)
    check_step(emulated_gpu, case, 0, warpgroups, RaggedTiling)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_emulated_kernels_update_a_layer_with_many_weights(emulated_gpu, optimizer):
    case = fixed_case([Conv(filters=8, norm=True), Dense(units=512)], (16, 16, 1), 4, 8)
    check_step(emulated_gpu, case.with_spec(optimizer=Optimizer(name=optimizer)))


@pytest.mark.parametrize("device", ["gpu", "oldest_gpu"])
class TestOnGpu:
    @pytest.mark.parametrize("seed", range(24))
    def test_random_networks_match_numpy(self, request, device, seed):
        case = random_case(seed, rich=seed >= 12, **GPU_SIZES)
        check_step(request.getfixturevalue(device), case, tiling_seed=seed if seed % 2 else None)

    @pytest.mark.parametrize("name", LARGE)
    def test_large_networks_match_numpy(self, request, device, name):
        check_step(request.getfixturevalue(device), fixed_case(*LARGE[name]))


@pytest.mark.parametrize("seed", range(24, 40))
def test_warpgroups_match_numpy_on_gpu(gpu, seed):
    if not gpu.target.has_warpgroups:
        pytest.skip("needs a GPU: a Hopper one")
    case = random_case(seed, rich=seed % 2 == 1, **GPU_SIZES | {"most_filters": 140})
    check_step(gpu, case, seed, warpgroups=True)
