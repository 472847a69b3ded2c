"""Whole jobs on the GPU back end, against the CPU's."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from convforge_engine.cpu.device import Cpu
from convforge_engine.data.dataset import Shape
from convforge_engine.errors import DivergedError, OutOfMemoryError
from convforge_engine.presets import PRESETS
from convforge_engine.spec import Conv, Dense, Optimizer, TrainingSpec
from convforge_engine.training import train
from tests.engine.cuda.test_kernels import fixed_case
from tests.engine.random_networks import random_case, random_dataset

DIGITS = random_dataset(Shape(28, 28, 1), 10, 9001, 5003)


def result_of(spec, device, dataset=DIGITS):
    *_, finished = train(spec, dataset, device)
    return finished.result


def curve_and_scores(device, case):
    with device.open(case.network, case.spec, case.dataset) as backend:
        backend.set_state(case.state())
        scores = backend.evaluate("test", all_views=True)
        steps = case.steps(10)
        return [backend.start_steps(part)().loss for part in np.split(steps, [1, 3, 6])], scores


@pytest.mark.parametrize(
    ("device", "seed"),
    [("emulated_gpu", 1), *((name, seed) for name in ("gpu", "oldest_gpu") for seed in range(6))],
)
def test_losses_and_scores_follow_the_cpu(request, device, seed):
    check_against_cpu(request.getfixturevalue(device), random_case(seed, rich=seed % 2 == 1))


@pytest.mark.parametrize("device", ["emulated_gpu", "gpu"])
@pytest.mark.parametrize(
    ("blocks", "image"),
    [([Conv(filters=4)], (5, 7, 3)), ([], (1, 3, 1))],
    ids=["an odd number of colour pixels", "three grey pixels"],
)
def test_batches_that_end_within_a_vector_follow_the_cpu(request, device, blocks, image):
    check_against_cpu(request.getfixturevalue(device), fixed_case(blocks, image, 3, 5))


def check_against_cpu(device, case):
    curve, scores = curve_and_scores(device, case)
    expected_curve, expected_scores = curve_and_scores(Cpu(), case)
    np.testing.assert_allclose(curve, expected_curve, rtol=0.005)
    np.testing.assert_allclose(scores.losses, expected_scores.losses, rtol=0.005, atol=0.002)
    assert np.mean(scores.predictions == expected_scores.predictions) > 0.95


def test_a_seed_repeats_exactly_and_learns(gpu):
    spec = TrainingSpec(model="paper", epochs=3, seed=7)
    results = [result_of(spec, gpu) for _ in range(4)]
    assert len({result.weights_sha256 for result in results}) == 1
    assert results[0].accuracy > 0.99
    other = result_of(spec.model_copy(update={"seed": 8}), gpu)
    assert other.weights_sha256 != results[0].weights_sha256


OVERLAPPED = {name: PRESETS[name].blocks for name in ("cifar", "resnet9")} | {
    "updated by warps": [Conv(filters=32), Dense(units=128)],
    "updated by warpgroups": [Dense(units=4096), Dense(units=2048)],
}


@pytest.mark.parametrize("seed", [*range(6), *OVERLAPPED])
def test_overlapping_kernels_and_resuming_change_nothing(gpu, monkeypatch, seed):
    if seed in OVERLAPPED:
        case = fixed_case(OVERLAPPED[seed], (32, 32, 3), 10, 300)
    else:
        case = random_case(seed, largest_side=36, most_filters=70, largest_batch=300, rich=seed > 2)
    case = case.with_spec(epochs=200)
    state, steps = case.state(), case.steps(200)
    with gpu.open(case.network, case.spec, case.dataset) as backend:
        backend.set_state(state)
        backend.start_steps(steps)()
        overlapped = backend.get_state()
    from convforge_engine.cuda.device import GpuJob

    launch = GpuJob._launch
    monkeypatch.setattr(GpuJob, "_launch", lambda job, call, overlaps: launch(job, call, False))
    for part in np.split(steps, [37]):
        with gpu.open(case.network, case.spec, case.dataset) as backend:
            backend.set_state(state)
            backend.start_steps(part)()
            state = backend.get_state()
    np.testing.assert_array_equal(state.parameters, overlapped.parameters, strict=True)
    assert np.isfinite(state.parameters).all()


def test_jobs_side_by_side_end_as_they_would_alone(gpu):
    specs = [TrainingSpec(model=model, epochs=2, seed=1) for model in ("paper", "lenet", "cifar")]
    alone = [result_of(spec, gpu).weights_sha256 for spec in specs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda spec: result_of(spec, gpu).weights_sha256, 2 * specs))
    assert together == 2 * alone


def test_a_diverged_job_fails_and_the_next_runs(gpu):
    spec = TrainingSpec(model="paper", epochs=1, seed=0)
    wild = spec.model_copy(update={"optimizer": Optimizer(name="sgd", learning_rate=1e4)})
    with pytest.raises(DivergedError, match="learning_rate"):
        result_of(wild, gpu)
    assert result_of(spec, gpu).accuracy > 0.9


def test_a_job_too_large_for_the_gpu_fails_and_the_next_runs(gpu):
    blocks = [Conv(filters=128, kernel=1, pool=1)] * 30 + [Conv(filters=8, pool=3), Dense(units=8)]
    huge = TrainingSpec(model=blocks, batch_size=8192, epochs=1)
    with pytest.raises(OutOfMemoryError, match="would fit with a batch_size of"):
        result_of(huge, gpu, random_dataset(Shape(32, 32, 1), 2, 10, 10))
    assert result_of(TrainingSpec(model="paper", epochs=1), gpu).accuracy > 0.9


def test_the_gpu_drops_a_dataset_when_the_host_does(gpu):
    dataset = random_dataset(Shape(28, 28, 1), 10, 100, 10)
    key = id(dataset.splits["train"].images)
    result_of(TrainingSpec(model="paper", epochs=1), gpu, dataset)
    assert key in gpu.residents
    del dataset
    gc.collect()
    assert key not in gpu.residents
