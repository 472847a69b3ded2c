"""Use the model of a job that has succeeded: its report, predictions and export."""

import tempfile
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from convforge_engine.export import Format, export
from convforge_engine.report import Report
from convforge_server.errors import InvalidError
from convforge_server.forms import FILES, Form, documented_form
from convforge_server.predictions import classify, max_files
from convforge_server.problems import MAX_FIELD_ERRORS
from convforge_server.records import Page, Prediction
from convforge_server.routes.downloads import Download, attachment
from convforge_server.routes.parameters import UseCaller, UsePredictors, UseServices

router = APIRouter(prefix="/jobs/{job_id}", tags=["trained models"])

IN_MEMORY_BYTES = 2**22


@router.get("/report", response_model=Report)
def get_report(job_id: str, services: UseServices, caller: UseCaller) -> Response:
    """The confusion matrix, each class's precision and recall, and the worst mistakes."""
    return Response(services.queries.report(job_id, caller), media_type="application/json")


@router.post("/predict", response_model=Page[Prediction], openapi_extra=documented_form({}))
async def predict(
    job_id: str,
    request: Request,
    services: UseServices,
    caller: UseCaller,
    predictors: UsePredictors,
    skip_unreadable: Annotated[
        bool, Query(description="Give an unreadable file an `error`, and answer for the rest.")
    ] = False,
) -> Response:
    """Classifies each image, in the order sent. It needs no GPU, and waits for no job."""

    def answer() -> str:
        data = classify(predictor, spool, form.parts)
        unreadable = [f"{each.file} ({each.error})" for each in data if each.error]
        if unreadable and not skip_unreadable:
            raise InvalidError("unreadable_image", _cannot_read(unreadable), FILES)
        return Page[Prediction](data=data, has_more=False).model_dump_json()

    predictor = await predictors.of(job_id, caller)
    folder = str(services.settings.data_dir)
    with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, dir=folder) as spool:
        form = Form(spool, set(), max_files(predictor))
        await form.read(request, services.settings.upload_timeout_seconds)
        return Response(await predictors.in_turn(answer), media_type="application/json")


@router.get("/model", response_class=Download)
def download_model(
    job_id: str,
    services: UseServices,
    caller: UseCaller,
    file_format: Annotated[Format, Query(alias="format")] = "safetensors",
) -> Response:
    """The model, with its class names, normalisation and resize rule."""
    content = export(services.trained_model(services.queries.row(job_id, caller).id), file_format)
    return Download(content, headers=attachment(f"{job_id}.{file_format}"))


def _cannot_read(files: list[str]) -> str:
    more = f" and {len(files) - MAX_FIELD_ERRORS:,} more" if files[MAX_FIELD_ERRORS:] else ""
    return (
        f"Cannot read {', '.join(files[:MAX_FIELD_ERRORS])}{more}. "
        "Add ?skip_unreadable=true to classify the rest."
    )
