"""Chooses tilings, and how kernels that run side by side share the multiprocessors."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from convforge_engine.cuda.balance import in_waves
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
LAUNCH_FLOP = 8e9  # in the weight gradients that warpgroups would take
LARGE_WARP_SLOWNESS = 1.4  # against the estimates of cost.py, which is fitted to small layers
WARP_FLOP_RATE = 3600  # the most that warps reach, in a nanosecond on one multiprocessor
UPDATED_WEIGHTS = 2**18  # in a layer, at least, for its gradient's blocks to update them
WEIGHTS_A_PIXEL = 2048  # likewise, for each pixel of its output in a batch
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
        self, convolutions: Sequence[Convolution]
    ) -> list[dict[int, GradientTiling]]:
        """A tiling for each, under its index, grouped by launch."""
        convolutions = [
            replace(each, updated=not each.normed and self.updates_at_once(each))
            for each in convolutions
        ]
        blanks = {
            key: self.faster_kind(
                GradientTiling(each, self.target), WarpgroupGradientTiling(each, self.target)
            )
            for key, each in enumerate(convolutions)
        }
        pipelined: dict[int, GradientTiling] = {
            key: self.choose(each) for key, each in blanks.items() if isinstance(each, Pipelined)
        }
        if not self.worth_launches(pipelined.values()):
            pipelined = {}
        launches = [{key: tiling} for key, tiling in self.balance(pipelined).items()]
        if others := [key for key in blanks if key not in pipelined]:
            keys = iter(others)
            for launch in self.share_out([convolutions[key] for key in others]):
                launches.append({next(keys): self.choose(blank) for blank in launch})
        return launches

    def updates_at_once(self, convolution: Convolution) -> bool:
        """It spares the gradient a trip through memory, but blocks cannot share out the batch."""
        least = max(UPDATED_WEIGHTS, WEIGHTS_A_PIXEL * convolution.pixels)
        return convolution.weight_count >= least

    def balance(self, tilings: dict[int, GradientTiling]) -> dict[int, GradientTiling]:
        return in_waves(tilings)

    def worth_launches(self, tilings: Iterable[Tiling]) -> bool:
        """In the small layers' launch, these would hide their waits. Warpgroups need their own."""
        return sum(tiling.convolution.flop for tiling in tilings) >= LAUNCH_FLOP

    def faster_kind(self, by_warps: T, by_warpgroups: T) -> T:
        flop = by_warps.convolution.flop
        if not self.target.has_warpgroups or flop < WARPGROUP_FLOP:
            return by_warps
        nanoseconds = self._best(by_warpgroups)[1]
        if nanoseconds * WARP_FLOP_RATE * self.target.multiprocessors < flop:
            return by_warpgroups  # which spares the long search among warps
        slowness = LARGE_WARP_SLOWNESS if isinstance(by_warps, ConvolutionTiling) else 1
        return by_warpgroups if nanoseconds < slowness * self._best(by_warps)[1] else by_warps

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
