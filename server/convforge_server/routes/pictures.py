"""Pictures of a dataset's classes and of a model's mistakes.

They are data URLs within JSON, because a browser sends no token when it loads an image.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Query

from convforge_engine.report import Report
from convforge_server.errors import InvalidError, NotFoundError
from convforge_server.pictures import (
    MAX_PICTURES,
    ClassSamples,
    PicturedMistake,
    class_samples,
    mistake_pictures,
)
from convforge_server.records import JobSpec, Page
from convforge_server.routes.parameters import UseCaller, UsePaging, UseServices

router = APIRouter()

LOADING = CapacityLimiter(4)  # threads of their own, since a dataset may have to be downloaded


@router.get("/datasets/{dataset_id}/samples", tags=["datasets"])
async def list_samples(
    dataset_id: str,
    services: UseServices,
    caller: UseCaller,
    paging: UsePaging,
    images: Annotated[int, Query(ge=1, le=16, description="Of each class.")] = 8,
) -> Page[ClassSamples]:
    """Each class, in the order of `classes`, with its size and a few of its images. A page
    has fewer classes than `limit` where they would come to over 1,024 images."""

    def answer() -> Page[ClassSamples]:
        dataset = services.dataset_queries.trainable(dataset_id, caller)
        classes = dataset.info.classes
        if paging.after and paging.after not in classes:
            raise InvalidError("invalid_request", "Give one of the dataset's classes.", "after")
        rest = range(classes.index(paging.after) + 1 if paging.after else 0, len(classes))
        labels = rest[: min(paging.limit, MAX_PICTURES // images)]
        arrays = services.arrays.browse(services.arrays.key(dataset.id))
        data = [class_samples(arrays, label, images) for label in labels]
        return Page(data=data, has_more=len(rest) > len(labels))

    return await to_thread.run_sync(answer, limiter=LOADING)


@router.get("/jobs/{job_id}/mistakes", tags=["trained models"])
async def list_mistakes(
    job_id: str,
    services: UseServices,
    caller: UseCaller,
    split: Annotated[
        Literal["validation", "test"] | None, Query(description="Left out, the result's.")
    ] = None,
) -> Page[PicturedMistake]:
    """The report's mistakes, the worst first, each with its picture."""

    def answer() -> Page[PicturedMistake]:
        report = Report.model_validate_json(services.queries.report(job_id, caller))
        scored = report if split in (None, report.split) else report.test
        if scored is None or split not in (None, scored.split):
            raise InvalidError("invalid_request", f"This job has no {split} split.", "split")
        spec = JobSpec.model_validate(services.queries.row(job_id, caller).spec)
        try:
            key = services.arrays.key(services.dataset_queries.trainable(spec.dataset, caller).id)
        except NotFoundError:
            found: Sequence[str | None] = [None] * len(scored.mistakes)
        else:
            redrawn = bool(spec.parent or spec.validation_fraction)
            found = mistake_pictures(services.arrays.browse(key), scored, redrawn=redrawn)
        pairs = zip(scored.mistakes, found, strict=True)
        data = [PicturedMistake(**vars(mistake), picture=picture) for mistake, picture in pairs]
        return Page(data=data, has_more=False)

    return await to_thread.run_sync(answer, limiter=LOADING)
