"""Classifies images with a job's model, on the CPU of the API's own machine."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import groupby
from typing import IO

from convforge_engine.checkpoint import TrainedModel
from convforge_engine.prediction import Predictor
from convforge_server.files import Files
from convforge_server.records import Prediction
from convforge_server.upload import Part

MODELS_KEPT = 8
THREADS = 8  # of their own, so that no number of predictions holds up events or uploads
BATCH_BYTES = 2**26  # of encoded images in memory at once


class Predictions:
    def __init__(self, files: Files) -> None:
        @lru_cache(MODELS_KEPT)  # a stored model never changes
        def predictor(model_file: str) -> Predictor:
            return Predictor(TrainedModel.from_safetensors(files.read(model_file)))

        self._predictor = predictor
        self._threads = ThreadPoolExecutor(THREADS)

    async def in_turn(self, work: Callable[[], str]) -> str:
        return await asyncio.wrap_future(self._threads.submit(work))

    def predict(self, model_file: str, spool: IO[bytes], parts: Sequence[Part]) -> list[Prediction]:
        predictor = self._predictor(model_file)
        outcomes = (each for batch in _batches(spool, parts) for each in predictor.predict(batch))
        return [
            Prediction(file=part.name, error=str(outcome))
            if isinstance(outcome, Exception)
            else Prediction(
                file=part.name, label=outcome.label, probabilities=outcome.probabilities
            )
            for part, outcome in zip(parts, outcomes, strict=True)
        ]


def _batches(spool: IO[bytes], parts: Sequence[Part]) -> Iterator[list[bytes]]:
    spool.seek(0)
    for _, batch in groupby(parts, lambda part: part.offset // BATCH_BYTES):
        yield [spool.read(part.size) for part in batch]
