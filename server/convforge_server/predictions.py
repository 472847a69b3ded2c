"""Classifies images with a job's model, on the CPU of the API's own machine."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import groupby
from typing import IO, TypeVar

from PIL import Image
from threadpoolctl import threadpool_info

from convforge_engine.checkpoint import TrainedModel
from convforge_engine.prediction import Predictor
from convforge_server.records import Caller, Prediction
from convforge_server.services import Services
from convforge_server.upload import Part

MODELS_KEPT = 8
THREADS = 8  # of their own, so that no number of predictions holds up events or uploads
BATCH_BYTES = 2**26  # of a request's files in memory at once
MAX_FILES = 10_000
MAX_PROBABILITIES = 4_000_000  # in one answer

Answer = TypeVar("Answer")


class Predictors:
    def __init__(self, services: Services) -> None:
        @lru_cache(MODELS_KEPT)  # a stored model never changes
        def load(model_file: str) -> Predictor:
            return Predictor(TrainedModel.from_safetensors(services.files.read(model_file)))

        self._load = load
        self._queries = services.queries
        self._threads = ThreadPoolExecutor(THREADS)
        self._threads.submit(_warm_up)

    async def of(self, job_id: str, caller: Caller) -> Predictor:
        return await self.in_turn(lambda: self._load(self._queries.model_file(job_id, caller)))

    async def in_turn(self, work: Callable[[], Answer]) -> Answer:
        return await asyncio.wrap_future(self._threads.submit(work))


def _warm_up() -> None:
    """These libraries' first use would cost the first prediction several times what it takes."""
    Image.preinit()  # imports the usual formats
    threadpool_info()  # resolves the path of every loaded library


def max_files(predictor: Predictor) -> int:
    return min(MAX_FILES, MAX_PROBABILITIES // len(predictor.model.classes))


def classify(predictor: Predictor, spool: IO[bytes], parts: Sequence[Part]) -> list[Prediction]:
    outcomes = (each for batch in _batches(spool, parts) for each in predictor.predict(batch))
    return [
        Prediction(file=part.name, error=str(outcome))
        if isinstance(outcome, Exception)
        else Prediction(file=part.name, **vars(outcome))
        for part, outcome in zip(parts, outcomes, strict=True)
    ]


def _batches(spool: IO[bytes], parts: Sequence[Part]) -> Iterator[list[bytes]]:
    spool.seek(0)
    for _, batch in groupby(parts, lambda part: part.offset // BATCH_BYTES):
        yield [spool.read(part.size) for part in batch]
