"""Sets images aside for scoring, where a dataset comes with none."""

import numpy as np

from convforge_engine.data.dataset import Split, SplitName
from convforge_engine.randomness import draw

WANTED = 1000  # images that give a steady score


def held_out_count(examples: int) -> int:
    """A tenth of a large set, rising to a fifth of a small one."""
    return max(1, examples // 10, min(WANTED, examples // 5))


def hold_out(whole: Split) -> dict[SplitName, Split]:
    """Takes the same share of each class, and the same images every time.

    One image of every class stays in training, unless no class has two.
    """
    count = len(whole)
    order = np.lexsort((draw(0, np.arange(count)), whole.labels))  # by class, at random within it
    labels = whole.labels[order]
    ranks = np.arange(count) - np.searchsorted(labels, labels)
    sizes = np.bincount(labels)[labels]
    # How far through its class each image lies: the lowest of these are a stratified sample.
    depths = np.where(ranks == sizes - 1, 1, (ranks + 0.5) / sizes)
    held = np.zeros(count, bool)
    held[order[np.argsort(depths, kind="stable")[: held_out_count(count)]]] = True
    return {
        "train": Split(whole.images[~held], whole.labels[~held]),
        "validation": Split(whole.images[held], whole.labels[held]),
    }
