"""Upload, inspect, share and delete datasets."""

import asyncio
import hashlib
import re
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from convforge_engine.data.dataset import Shape
from convforge_engine.data.limits import MAX_SIZE
from convforge_engine.data.named import NAMED
from convforge_server import VERSION
from convforge_server.arrays import stream_npz
from convforge_server.datasets import NewDataset
from convforge_server.errors import ConflictError, ForbiddenError, InvalidError
from convforge_server.forms import Form, documented_form
from convforge_server.records import MAX_NAME, Caller, Dataset, Page
from convforge_server.routes.downloads import Download, attachment
from convforge_server.routes.parameters import UseAdmin, UseCaller, UsePaging, UseServices
from convforge_server.services import Services
from convforge_server.store.database import Row
from convforge_server.upload import SPOOL, Manifest

router = APIRouter(prefix="/datasets", tags=["datasets"])

STORING = CapacityLimiter(8)  # threads of their own, since sending to S3 can take minutes
FIELDS = {
    "name": "What jobs may call it. Left out, the first file's or its folder's.",
    "size": "N, for images of N x N pixels; or HEIGHTxWIDTHxCHANNELS. Left out, it suits them.",
}


@router.post("", status_code=202, openapi_extra=documented_form(FIELDS))
async def upload_dataset(
    request: Request, response: Response, services: UseServices, caller: UseCaller
) -> Dataset:
    """Takes archives, images, tables or arrays; a file's name may hold its folders. A worker then
    decodes them: ask for the dataset until its `status` is `ready` or `failed`."""
    settings, cleanup = services.settings, ExitStack()
    check_room = await asyncio.to_thread(services.quotas.meter, caller.user)
    check_room(int(request.headers.get("content-length", 0)))
    try:
        folder = cleanup.enter_context(services.scratch.folder()) / "upload"
        folder.mkdir()
        with (folder / SPOOL).open("wb") as spool:
            form = Form(spool, set(FIELDS), settings.max_files)
            await form.read(request, settings.upload_timeout_seconds, check_room)
        dataset = await to_thread.run_sync(_create, services, caller, form, folder, limiter=STORING)
    finally:
        await asyncio.to_thread(cleanup.close)  # removing a large file takes a while
    response.headers["Location"] = f"/datasets/{dataset.id}"
    return dataset


@router.get("")
def list_datasets(services: UseServices, caller: UseCaller, paging: UsePaging) -> Page[Dataset]:
    """The built-in datasets, then the uploads that you may see, newest first."""
    return services.dataset_queries.page(caller, paging.after, paging.limit)


@router.get("/{dataset_id}")
def get_dataset(dataset_id: str, services: UseServices, caller: UseCaller) -> Dataset:
    return services.dataset_queries.get(dataset_id, caller)


@router.delete("/{dataset_id}", status_code=204)
def delete_dataset(dataset_id: str, services: UseServices, caller: UseCaller) -> None:
    """Refused while an unfinished job uses it. Finished jobs keep their models."""
    services.datasets.delete(_own_upload(services, caller, dataset_id))


@router.post("/{dataset_id}/share")
def share_dataset(dataset_id: str, services: UseServices, admin: UseAdmin) -> Dataset:
    """For admins. Every user may then see the upload, download it and train on it."""
    row = services.datasets.share(_own_upload(services, admin, dataset_id).id, shared=True)
    return services.dataset_queries.describe(row)


@router.post("/{dataset_id}/unshare")
def unshare_dataset(dataset_id: str, services: UseServices, admin: UseAdmin) -> Dataset:
    """For admins. Jobs that were submitted while it was shared go on."""
    row = services.datasets.share(_own_upload(services, admin, dataset_id).id, shared=False)
    return services.dataset_queries.describe(row)


@router.get("/{dataset_id}/arrays", response_class=Download)
def download_arrays(dataset_id: str, services: UseServices, caller: UseCaller) -> Response:
    """What the engine sees, as .npz: `x_SPLIT` (uint8 NHWC), `y_SPLIT` (indexes into `classes`)."""
    dataset_id = services.dataset_queries.trainable(dataset_id, caller).id
    dataset = services.arrays.shared(services.arrays.key(dataset_id))
    headers = attachment("arrays.npz")
    return StreamingResponse(stream_npz(dataset), media_type=Download.media_type, headers=headers)


def _own_upload(services: Services, caller: Caller, key: str) -> Row:
    if key in NAMED:
        raise ConflictError("dataset_built_in", f"{key} is built in, and stays as it is.")
    row = services.dataset_queries.row(key, caller)
    if not caller.manages(row.owner):
        raise ForbiddenError("not_owner", f"Dataset {row.id} is shared with you, but not yours.")
    return row


def _create(services: Services, caller: Caller, form: Form, folder: Path) -> Dataset:
    size = _parse_size(form.fields["size"]) if "size" in form.fields else None
    first = PurePosixPath(form.parts[0].name.lstrip("./")).parts or ("upload",)
    name = form.fields.get("name") or first[0].partition(".")[0][:MAX_NAME]
    if len(name) > MAX_NAME:
        raise InvalidError("invalid_request", f"It may have {MAX_NAME} characters at most.", "name")
    if "\0" in name:
        raise InvalidError("invalid_request", "It may not hold a NUL character.", "name")
    # Again, as the user's other uploads may have ended meanwhile.
    services.quotas.check_storage(caller.user, (folder / SPOOL).stat().st_size)
    Manifest.model_construct(size=size, parts=form.parts).write(folder)
    upload_sha256 = hashlib.sha256(f"{form.sha256} {size} {VERSION}".encode()).hexdigest()
    row = services.datasets.create(NewDataset(caller.user, name, upload_sha256), folder)
    return services.dataset_queries.describe(row)


def _parse_size(text: str) -> int | Shape:
    if match := re.fullmatch(r"([0-9]+)(?:x([0-9]+)x([13]))?", text.strip()):
        numbers = [int(number) for number in match.groups() if number]
        if min(numbers) >= 1 and max(numbers) <= MAX_SIZE:
            return numbers[0] if len(numbers) == 1 else Shape(*numbers)
    message = f"Give a side from 1 to {MAX_SIZE}, or HEIGHTxWIDTHxCHANNELS, as in 48x64x3."
    raise InvalidError("invalid_request", message, "size")
