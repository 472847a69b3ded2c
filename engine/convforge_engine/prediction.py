"""Classifies images with a trained model, on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import BinaryIO

import joblib
import numpy as np
from threadpoolctl import threadpool_limits

from convforge_engine.checkpoint import TrainedModel
from convforge_engine.cpu import partition, passes
from convforge_engine.cpu.inputs import Pixels
from convforge_engine.data.images import UnreadableImageError
from convforge_engine.network import Floats
from convforge_engine.team import Team

THREADS = min(joblib.cpu_count(), 8)  # each may hold a large photo


@dataclass(frozen=True)
class Prediction:
    label: str
    probabilities: dict[str, float]


Outcome = Prediction | UnreadableImageError


class Predictor:
    """Safe to share between threads. Each caller works on its own images, so none has to wait."""

    def __init__(self, model: TrainedModel) -> None:
        self.model = model
        self._team = _team()

    def predict(self, files: Sequence[bytes | BinaryIO]) -> list[Outcome]:
        """For each image file in order, its prediction or why it has none."""

        def classify(piece: slice) -> list[Outcome]:
            decoded = [self._decode(file) for file in files[piece]]
            images = [each for each in decoded if isinstance(each, np.ndarray)]
            rows = iter(self._probabilities(np.stack(images)) if images else ())
            return [
                self._prediction(next(rows)) if isinstance(each, np.ndarray) else each
                for each in decoded
            ]

        parts = self._team.map(classify, self._pieces(len(files))) if files else []
        return [outcome for part in parts for outcome in part]

    def probabilities(self, images: Pixels) -> Floats:
        """As [image, class], for images that already have the model's shape."""
        if images.shape[1:] != self.model.network.image:
            raise ValueError(f"Expected images of {self.model.network.image}: {images.shape[1:]}")
        pieces = self._pieces(len(images))
        return np.concatenate(self._team.map(lambda at: self._probabilities(images[at]), pieces))

    def _pieces(self, count: int) -> list[slice]:
        """One for every thread at least, since decoding a photo takes longer than the network."""
        chunks = partition.chunks(self.model.network, count)
        return partition.evenly(count, max(len(chunks), THREADS))

    def _decode(self, file: bytes | BinaryIO) -> Pixels | UnreadableImageError:
        try:
            return self.model.rule.apply(file if isinstance(file, bytes) else file.read())
        except UnreadableImageError as error:
            return UnreadableImageError(str(error))  # without the frames, which hold the file

    def _probabilities(self, images: Pixels) -> Floats:
        model = self.model
        logits = passes.mean_logits(
            model.network, model.parameters, images, model.normalisation, model.views
        )
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))

    def _prediction(self, row: Floats) -> Prediction:
        classes = self.model.classes
        return Prediction(classes[row.argmax()], dict(zip(classes, row.tolist(), strict=True)))


@cache
def _team() -> Team:
    """Keeps this process's BLAS to one thread from now on, as its own would compete with ours."""
    threadpool_limits(1, "blas")
    return Team(THREADS)
