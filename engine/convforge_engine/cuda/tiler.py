"""Chooses tilings, and how kernels that run side by side share the multiprocessors."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from convforge_engine.cuda.cache import Cache
from convforge_engine.cuda.candidates import candidates_for
from convforge_engine.cuda.cost import estimate
from convforge_engine.cuda.geometry import Convolution
from convforge_engine.cuda.target import Target
from convforge_engine.cuda.tiles import ConvolutionTiling, GradientTiling, Tiling
from convforge_engine.cuda.warpgroup_tiles import (
    Pipelined,
    WarpgroupConvolutionTiling,
    WarpgroupGradientTiling,
)

T = TypeVar("T", bound=Tiling)

LAUNCH_NANOSECONDS = 500  # from one kernel's end until the next goes on
LAYERS_A_LAUNCH = 5  # more would be slow to compile
WARPGROUP_FLOP = 2e9  # below this, the few large blocks of warpgroups cannot fill the GPU
WARP_FLOP_RATE = 3000  # the most that warps reach, in a nanosecond on one multiprocessor
SHARES = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 28, 33)  # in 33rds of the GPU


class _Option(NamedTuple):
    nanoseconds: float
    multiprocessors: int  # that it keeps busy
    blank: GradientTiling


@dataclass(frozen=True)
class Tiler:
    target: Target
    cache: Cache

    def for_convolution(self, convolution: Convolution) -> ConvolutionTiling:
        blanks = (
            ConvolutionTiling(convolution, self.target),
            WarpgroupConvolutionTiling(convolution, self.target),
        )
        return self.choose(self.faster_kind(*blanks))

    def for_weight_gradients(
        self, convolutions: Mapping[int, Convolution]
    ) -> list[dict[int, GradientTiling]]:
        """A tiling for each, under the same key, grouped by launch."""
        by_warps: list[int] = []
        by_threads: dict[int, dict[int, GradientTiling]] = defaultdict(dict)
        for key, each in convolutions.items():
            blank = self.faster_kind(
                GradientTiling(each, self.target), WarpgroupGradientTiling(each, self.target)
            )
            if isinstance(blank, Pipelined):
                tiling = self.choose(blank)
                by_threads[tiling.threads][key] = tiling
            else:
                by_warps.append(key)
        launches = [launch for alike in by_threads.values() for launch in _side_by_side(alike)[1]]
        keys = iter(by_warps)
        for launch in self.share_out([convolutions[key] for key in by_warps]) if by_warps else []:
            launches.append({next(keys): self.choose(blank) for blank in launch})
        return launches

    def faster_kind(self, by_warps: T, by_warpgroups: T) -> T:
        flop = by_warps.convolution.flop
        if not self.target.has_warpgroups or flop < WARPGROUP_FLOP:
            return by_warps
        nanoseconds = self._best(by_warpgroups)[1]
        unbeatable = nanoseconds * WARP_FLOP_RATE * self.target.multiprocessors < flop
        return by_warpgroups if unbeatable or nanoseconds < self._best(by_warps)[1] else by_warps

    def choose(self, blank: T) -> T:
        return self._best(blank)[0]

    def share_out(self, convolutions: Sequence[Convolution]) -> list[list[GradientTiling]]:
        """Gives each weight gradient a target of its own: its share of the multiprocessors.

        Side by side, their waits for memory overlap and each leaves fewer partial gradients. If
        that is no faster, each has the whole GPU in turn.
        """
        if len(convolutions) > LAYERS_A_LAUNCH:
            half = len(convolutions) // 2
            return self.share_out(convolutions[:half]) + self.share_out(convolutions[half:])
        whole = self.target.multiprocessors
        in_turn = [self._option(convolution, whole) for convolution in convolutions]
        # The slowest layer gets its next share, for as long as there are multiprocessors left.
        growing = [self._ever_faster(convolution) for convolution in convolutions]
        picks, best = [next(options) for options in growing], None
        while sum(pick.multiprocessors for pick in picks) <= whole:
            best = picks.copy()
            slowest = max(range(len(picks)), key=lambda index: picks[index].nanoseconds)
            if (faster := next(growing[slowest], None)) is None:
                break
            picks[slowest] = faster
        serial = sum(option.nanoseconds + LAUNCH_NANOSECONDS for option in in_turn)
        if best and max(pick.nanoseconds for pick in best) < serial:
            return [[pick.blank for pick in best]]
        return [[option.blank] for option in in_turn]

    def _ever_faster(self, convolution: Convolution) -> Iterator[_Option]:
        fastest = math.inf
        for share in sorted({max(1, self.target.multiprocessors * each // 33) for each in SHARES}):
            if (option := self._option(convolution, share)).nanoseconds < fastest:
                fastest = option.nanoseconds
                yield option

    def _option(self, convolution: Convolution, share: int) -> _Option:
        blank = GradientTiling(convolution, replace(self.target, multiprocessors=share))
        tiling, nanoseconds = self._best(blank)
        return _Option(nanoseconds, min(tiling.workers * tiling.slices, share), blank)

    def _best(self, blank: T) -> tuple[T, float]:
        def search() -> bytes:
            candidates = candidates_for(blank)
            estimates = estimate(candidates)
            if not len(estimates):
                return json.dumps([{}, math.inf]).encode()
            best = candidates.pick(np.argmin(estimates))
            return json.dumps([best.choices(), estimates.min()], default=int).encode()

        choices, nanoseconds = json.loads(self.cache.get(repr(blank), search))
        return replace(blank, **choices), nanoseconds


def _side_by_side(
    tilings: dict[int, GradientTiling],
) -> tuple[float, list[dict[int, GradientTiling]]]:
    """The fastest way to group warpgroups' weight gradients into launches, and its nanoseconds.

    Each keeps its tiles, and gets as many workers as make it end with the others.
    """
    items = list(tilings.items())
    options = [_balanced(tilings)] if len(items) <= LAYERS_A_LAUNCH else []
    if len(items) > 1:
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        first, second = (_side_by_side(dict(half)) for half in halves)
        options.append((first[0] + second[0], first[1] + second[1]))
    return min(options, key=lambda option: option[0])


def _balanced(tilings: dict[int, GradientTiling]) -> tuple[float, list[dict[int, GradientTiling]]]:
    whole = next(iter(tilings.values())).target.multiprocessors
    times = {
        key: estimate(replace(each, workers=np.arange(1, each.workers + 1)))
        for key, each in tilings.items()
    }
    workers = dict.fromkeys(tilings, 1)
    spare = whole - sum(each.slices for each in tilings.values())
    if spare < 0 and len(tilings) > 1:
        return math.inf, []
    while True:
        slowest = max(tilings, key=lambda key: times[key][workers[key] - 1])
        spare -= tilings[slowest].slices
        if spare < 0 or workers[slowest] == tilings[slowest].workers:
            break
        workers[slowest] += 1
    launch = {key: replace(each, workers=workers[key]) for key, each in tilings.items()}
    return times[slowest][workers[slowest] - 1], [launch]
