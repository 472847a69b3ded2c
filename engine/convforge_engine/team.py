"""Threads that share out short pieces of work, for prediction."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

Outcome = TypeVar("Outcome")


class Team:
    """The caller works too: waking a thread for it would take as long as some pieces do."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._helpers = ThreadPoolExecutor(size, "cpu")

    def map(self, work: Callable[[slice], Outcome], pieces: Sequence[slice]) -> list[Outcome]:
        waiting = iter(range(len(pieces)))

        def take_pieces() -> dict[int, Outcome]:
            with np.errstate(all="ignore"):  # divergence shows in the loss
                return {index: work(pieces[index]) for index in waiting}

        helpers = [self._helpers.submit(take_pieces) for _ in pieces[1 : self._size]]
        outcomes = take_pieces()
        for helper in helpers:
            if not helper.cancel():
                outcomes |= helper.result()
        return [outcomes[index] for index in range(len(pieces))]
