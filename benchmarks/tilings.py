"""Fits the weights of the engine's cost models, by timing steps with one kernel's tiling changed.

`measure` needs a GPU and appends to a file of samples; `fit` reads it and prints the weights.
With `--wide`, both work on Hopper's warpgroups, whose kernels are long enough to time alone.
"""

import argparse
import copy
import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from benchmarks.workloads import SMALL, WIDE, Workload, random_wide_workloads, random_workloads
from convforge_engine.backend import State
from convforge_engine.cuda.candidates import candidates_for
from convforge_engine.cuda.cost import estimate, update_nanoseconds, work_of
from convforge_engine.cuda.geometry import Convolution, Map
from convforge_engine.cuda.operations import Operations
from convforge_engine.cuda.target import Target
from convforge_engine.cuda.tiler import T, Tiler
from convforge_engine.cuda.tiles import ConvolutionTiling, GradientTiling, Tiling
from convforge_engine.cuda.trainer import Trainer
from convforge_engine.cuda.training_plan import TrainingPlan
from convforge_engine.cuda.warpgroup_tiles import (
    Pipelined,
    WarpgroupConvolutionTiling,
    WarpgroupGradientTiling,
)

if TYPE_CHECKING:
    from convforge_engine.cuda.device import Gpu, GpuJob

KINDS = {
    kind.__name__: kind
    for kind in (
        ConvolutionTiling,
        GradientTiling,
        WarpgroupConvolutionTiling,
        WarpgroupGradientTiling,
    )
}
TILED = ("forward", "input_gradient", "weight_gradients")
TIMED_STEPS = 12
SPARE_BYTES = 2**32  # room for any tiling's partial sums


@dataclass(frozen=True)
class Trial(Tiler):
    """Follows the rules but for `changed`, and notes what it was asked for."""

    changed: dict[Tiling, Tiling] = field(default_factory=dict)
    blanks: list[Tiling] = field(default_factory=list)

    def choose(self, blank: T) -> T:
        self.blanks.append(blank)
        return cast(T, self.changed.get(blank) or super().choose(blank))

    def balance(self, tilings: dict[int, GradientTiling]) -> dict[int, GradientTiling]:
        return tilings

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
    shares = [own] if isinstance(blank, ConvolutionTiling | Pipelined) else [own, own // 2, 2 * own]
    targets = {
        replace(target, multiprocessors=min(max(1, n), target.multiprocessors)) for n in shares
    }
    lists = (
        shortlist(candidates_for(replace(blank, target=each)), count // len(targets), seed)
        for each in targets
    )
    return [tiling for tilings in lists for tiling in tilings]


class Sampler:
    def __init__(self, gpu: "Gpu", job: "GpuJob", workload: Workload) -> None:
        self.gpu, self.job, self.workload = gpu, job, workload
        rules = Tiler(gpu.target, gpu.cache)
        trainer = Trainer(job, rules, workload.network, workload.spec, workload.dataset())
        trainer.set_state(State.starting_at(workload.parameters()))
        trainer.start_steps(workload.steps(32))()
        self.graphs = trainer.training
        self.spare = {name: job.allocate(SPARE_BYTES) for name in ("partials", "parts")}
        self.spare |= {name: job.allocate(2**24) for name in ("tasks", "arrivals", "moments")}

    def plan(self, trial: Trial) -> TrainingPlan:
        network, spec = self.workload.network, self.workload.spec
        return TrainingPlan(
            Operations(trial), network, spec.batch_size, spec.optimizer.name, self.job.prepare
        )

    def microseconds(self, plan: TrainingPlan, only: str | None) -> float:
        """Of a step, or of the launch with this label."""
        run = copy.copy(self.graphs)
        run.plan, run.addresses = copy.copy(plan), run.addresses | self.spare
        run.plan.step = [launch for launch in plan.step if only in (None, launch.label)]
        self.job.upload(self.spare["tasks"], plan.tables["tasks"])
        graph = self.job.record(run.calls(TIMED_STEPS)[bool(only) :])
        readings = [self.job.stopwatch(graph) for _ in range(5)]
        return min(read() for read in readings[1:]) * 1e6 / TIMED_STEPS

    def samples(self, count: int, seed: int, wide: bool) -> Iterator[dict[str, Any]]:
        target, cache = self.gpu.target, self.gpu.cache
        usual = Trial(target, cache)
        first = self.plan(usual)
        known = {launch.kernel for launch in first.step}
        trials = [
            [
                (each, self.plan(Trial(target, cache, {blank: each})))
                for each in alternatives(blank, target, count, seed)
            ]
            for blank in dict.fromkeys(usual.blanks)
            if isinstance(blank, Pipelined) == wide
        ]
        for _ in range(20):  # until the clocks have settled
            self.microseconds(first, None)
        for group in trials:
            launches = (launch for _, plan in group for launch in plan.step)
            changed = (
                each.label
                for each in launches
                if each.kernel not in known and each.kernel.name in TILED
            )
            only = next(changed, None) if wide else None
            for tiling, plan in group if only or not wide else []:
                facts = {
                    "workload": self.workload.name,
                    "kind": type(tiling).__name__,
                    "seed": seed,
                }
                facts["multiprocessors"] = target.multiprocessors
                yield facts | {
                    "tiling": asdict(tiling),
                    "microseconds": self.microseconds(plan, only),
                }


def measure(workloads: list[Workload], options: argparse.Namespace) -> None:
    from convforge_engine.cuda.device import Gpu

    gpu, deadline = Gpu(), time.monotonic() + options.seconds
    for workload in workloads:
        if time.monotonic() > deadline:
            break
        with gpu.job() as job, options.samples.open("a") as file:
            sampler = Sampler(gpu, job, workload)
            samples = list(sampler.samples(options.tilings, options.seed, options.wide))
            file.writelines(json.dumps(each, default=int) + "\n" for each in samples)
        print(f"{workload.name}: {len(samples)} samples", flush=True)


def read_samples(path: Path, wide: bool) -> list[list[tuple[Tiling, float]]]:
    """Groups of samples that differ in one kernel alone, in nanoseconds."""
    groups: dict[tuple[Any, ...], list[tuple[Tiling, float]]] = defaultdict(list)
    for each in map(json.loads, path.read_text().splitlines()):
        choices = each["tiling"]
        sizes, target = choices.pop("convolution"), Target(**choices.pop("target"))
        maps = {side: Map(**sizes[side]) for side in ("input", "output")}
        tiling = KINDS[each["kind"]](Convolution(**sizes | maps), target, **choices)
        key = each["kind"], each["workload"], each["seed"], tiling.convolution
        if isinstance(tiling, Pipelined) != wide:
            continue
        # On a GPU with room to spare, blocks beyond a kernel's share would not wait their turn.
        if target.multiprocessors >= min(tiling.workers * tiling.slices, each["multiprocessors"]):
            groups[key].append((tiling, 1000 * each["microseconds"]))
    return list(groups.values())


def fit(groups: list[list[tuple[Tiling, float]]], wide: bool) -> dict[str, float]:
    """Fits the differences within each group, trusting its fast samples most and outliers least.

    A kernel that was timed alone also tells its whole time.
    """
    from sklearn.linear_model import LinearRegression

    works = [[work_of(tiling) for tiling, _ in group] for group in groups]
    names = list({name: None for group in works for name in group[0]})
    tables = [
        np.column_stack(
            [
                [[work.get(name, 0) for name in names] for work in rows],
                [spent - update_nanoseconds(tiling) for tiling, spent in group],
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
            if wide:
                rows.append(table * trust[:, None] / 2)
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
    parser.add_argument("--wide", action="store_true")
    options = parser.parse_args()
    if options.action == "fit":
        print(fit(read_samples(options.samples, options.wide), options.wide))
    elif options.wide:
        measure(WIDE + random_wide_workloads(options.random, options.seed), options)
    else:
        measure(SMALL + random_workloads(options.random, options.seed)[::-1], options)


if __name__ == "__main__":
    main()
