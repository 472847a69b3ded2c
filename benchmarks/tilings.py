"""Fits the weights of the engine's cost model, by timing steps with one kernel's tiling changed.

`measure` needs a GPU and appends to a file of samples; `fit` reads it and prints the weights.
"""

import argparse
import copy
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from benchmarks.workloads import SMALL, Workload, random_workloads
from convforge_engine.backend import State
from convforge_engine.cuda.cache import Cache
from convforge_engine.cuda.candidates import candidates_for
from convforge_engine.cuda.compiler import compile_all
from convforge_engine.cuda.cost import estimate, work_of
from convforge_engine.cuda.geometry import Convolution, Map
from convforge_engine.cuda.kernel import Kernel
from convforge_engine.cuda.operations import Operations
from convforge_engine.cuda.plan import TrainingPlan
from convforge_engine.cuda.target import Target
from convforge_engine.cuda.tiler import T, Tiler
from convforge_engine.cuda.tiles import ConvolutionTiling, GradientTiling, Tiling
from convforge_engine.cuda.trainer import Trainer

if TYPE_CHECKING:
    from convforge_engine.cuda.device import Gpu

KINDS = {kind.__name__: kind for kind in (ConvolutionTiling, GradientTiling)}
TIMED_STEPS = 12
SPARE_BYTES = 2**32  # room for any tiling's partial sums

_cache_at = cache(Cache)


@dataclass(frozen=True)
class Trial(Tiler):
    """Follows the rules but for `changed`, and notes what it was asked for."""

    changed: dict[Tiling, Tiling] = field(default_factory=dict)
    blanks: list[Tiling] = field(default_factory=list)

    def choose(self, blank: T) -> T:
        self.blanks.append(blank)
        return cast(T, self.changed.get(blank) or super().choose(blank))

    def share_out(self, convolutions: Sequence[Convolution]) -> list[list[GradientTiling]]:
        """In turn: side by side, only the slowest weight gradient would show in a step's time."""
        return _in_turn(Tiler(self.target, self.cache), tuple(convolutions))


@cache
def _in_turn(rules: Tiler, convolutions: tuple[Convolution, ...]) -> list[list[GradientTiling]]:
    return [[blank] for launch in rules.share_out(convolutions) for blank in launch]


def shortlist(candidates: Tiling, count: int, seed: int) -> list[Tiling]:
    """The best estimate, then others drawn with more and more disregard for theirs."""
    generator = np.random.default_rng(seed)
    picked: dict[tuple[int, ...], Tiling] = {}
    logarithms = np.log(estimate(candidates))
    for noise in np.linspace(0, 0.25, count):
        for index in np.argsort(generator.normal(logarithms, noise))[: 4 * count]:
            tiling = candidates.pick(index)
            if picked.setdefault(tuple(map(int, tiling.choices().values())), tiling) is tiling:
                break
    return list(picked.values())


def alternatives(blank: Tiling, target: Target, count: int, seed: int) -> list[Tiling]:
    """Sharing out the GPU needs estimates that compare across shares, so those vary too."""
    own = blank.target.multiprocessors
    shares = [own] if isinstance(blank, ConvolutionTiling) else [own, own // 2, 2 * own]
    targets = {
        replace(target, multiprocessors=min(max(1, n), target.multiprocessors)) for n in shares
    }
    lists = (
        shortlist(candidates_for(replace(blank, target=each)), count // len(targets), seed)
        for each in targets
    )
    return [tiling for tilings in lists for tiling in tilings]


def _compile(architecture: str, folder: Path, kernels: list[Kernel]) -> None:
    compile_all(kernels, architecture, _cache_at(folder))


def sample(
    gpu: "Gpu", pool: Executor, folder: Path, workload: Workload, count: int, seed: int
) -> Iterator[dict[str, Any]]:
    with gpu.job() as job:
        rules = Tiler(gpu.target, gpu.cache)
        trainer = Trainer(job, rules, workload.network, workload.spec, workload.dataset())
        trainer.set_state(State.starting_at(workload.parameters()))
        trainer.start_steps(workload.steps(32))()
        spare = {"partials": job.allocate(SPARE_BYTES), "parts": job.allocate(SPARE_BYTES)}
        spare |= {"tasks": job.allocate(2**24), "arrivals": job.allocate(2**24)}

        def plan_with(trial: Trial) -> TrainingPlan:
            return TrainingPlan(
                Operations(trial), workload.network, trainer.layout, workload.batch_size, False
            )

        def microseconds(plan: TrainingPlan) -> float:
            run = copy.copy(trainer.training)
            run.plan, run.addresses = plan, run.addresses | spare
            job.upload(spare["tasks"], plan.tasks)
            graph = job.record(run.calls(TIMED_STEPS))
            readings = [job.stopwatch(graph) for _ in range(5)]
            return min(read() for read in readings[1:]) * 1e6 / TIMED_STEPS

        usual = Trial(gpu.target, gpu.cache)
        known = {launch.kernel for launch in plan_with(usual).step}
        job.load(known)
        tilings = [
            (blank, tiling)
            for blank in dict.fromkeys(usual.blanks)
            for tiling in alternatives(blank, gpu.target, count, seed)
        ]
        trials = []
        for blank, tiling in tilings:
            plan = plan_with(Trial(gpu.target, gpu.cache, {blank: tiling}))
            new = [launch.kernel for launch in plan.step if launch.kernel not in known]
            trials.append((plan, new, pool.submit(_compile, gpu.target.architecture, folder, new)))
        for *_, compiled in trials:
            compiled.result()
        job.load({kernel for _, new, _ in trials for kernel in new})
        for _ in range(20):  # until the clocks have settled
            microseconds(trials[0][0])
        for (_, tiling), (plan, *_) in zip(tilings, trials, strict=True):
            facts = {"workload": workload.name, "kind": type(tiling).__name__, "seed": seed}
            facts["multiprocessors"] = gpu.target.multiprocessors
            yield facts | {"tiling": asdict(tiling), "microseconds": microseconds(plan)}


def measure(path: Path, workloads: list[Workload], count: int, seed: int, seconds: float) -> None:
    from convforge_engine.cuda.device import Gpu

    deadline = time.monotonic() + seconds
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(mp_context=get_context("spawn")) as pool,
        path.open("a") as file,
    ):
        gpu = Gpu(cache_dir=Path(folder))
        for workload in workloads:
            if time.monotonic() > deadline:
                break
            samples = list(sample(gpu, pool, Path(folder), workload, count, seed))
            file.writelines(json.dumps(each, default=int) + "\n" for each in samples)
            times = [each["microseconds"] for each in samples]
            print(f"{workload.name}: {len(times)} samples, {times[0]:.1f} us a step", flush=True)


def read_samples(path: Path) -> list[list[tuple[Tiling, float]]]:
    """Groups of samples that differ in one kernel alone, in nanoseconds."""
    groups: dict[tuple[Any, ...], list[tuple[Tiling, float]]] = defaultdict(list)
    for each in map(json.loads, path.read_text().splitlines()):
        choices = each["tiling"]
        sizes, target = choices.pop("convolution"), Target(**choices.pop("target"))
        maps = {side: Map(**sizes[side]) for side in ("input", "output")}
        tiling = KINDS[each["kind"]](Convolution(**sizes | maps), target, **choices)
        key = each["kind"], each["workload"], each["seed"], tiling.convolution
        # On a GPU with room to spare, blocks beyond a kernel's share would not wait their turn.
        if target.multiprocessors >= min(tiling.workers * tiling.slices, each["multiprocessors"]):
            groups[key].append((tiling, 1000 * each["microseconds"]))
    return list(groups.values())


def fit(groups: list[list[tuple[Tiling, float]]]) -> dict[str, float]:
    """Fits the differences within each group, trusting its fast samples most and outliers least."""
    from sklearn.linear_model import LinearRegression

    works = [[work_of(tiling) for tiling, _ in group] for group in groups]
    names = list({name: None for group in works for name in group[0]})
    tables = [
        np.column_stack(
            [
                [[work.get(name, 0) for name in names] for work in rows],
                [spent for _, spent in group],
            ]
        )
        for rows, group in zip(works, groups, strict=True)
    ]
    scales = [800 + 0.4 * min(estimate(tiling) for tiling, _ in group) for group in groups]
    weights = np.zeros(len(names))
    for _ in range(8):
        rows = []
        for table, scale in zip(tables, scales, strict=True):
            spent = table[:, -1]
            trust = 1 / (spent - spent.min() + scale)
            if weights.any():
                errors = spent - table[:, :-1] @ weights
                trust /= np.sqrt(0.05 + np.abs(errors - np.median(errors)) * trust)
            rows.append((table - np.average(table, 0, trust**2)) * trust[:, None])
        work, spent = np.hsplit(np.concatenate(rows), [-1])
        unit = np.maximum(work.std(axis=0), 1e-9)
        regression = LinearRegression(fit_intercept=False, positive=True)
        weights = regression.fit(work / unit, spent[:, 0]).coef_ / unit
    return {name: float(f"{w:.3g}") for name, w in zip(names, weights, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["measure", "fit"])
    parser.add_argument("samples", type=Path)
    parser.add_argument("--tilings", type=int, default=24, help="to try for each kernel")
    parser.add_argument("--random", type=int, default=10, help="networks beside the named ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=600, help="start no network after this")
    options = parser.parse_args()
    if options.action == "measure":
        workloads = SMALL + random_workloads(options.random, options.seed)[::-1]
        measure(options.samples, workloads, options.tilings, options.seed, options.seconds)
    else:
        print(fit(read_samples(options.samples)))


if __name__ == "__main__":
    main()
