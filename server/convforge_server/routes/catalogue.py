"""What a job can name: presets and datasets."""

from typing import Any, Literal

from fastapi import APIRouter

from convforge_engine.data.dataset import DatasetInfo, SplitName
from convforge_engine.data.named import NAMED
from convforge_engine.presets import PRESETS
from convforge_engine.spec import Block
from convforge_server.errors import NotFoundError
from convforge_server.records import Page, Record
from convforge_server.routes.parameters import UsePaging

router = APIRouter(tags=["catalogue"])


class Preset(Record):
    id: str
    """What a job gives as its `model`."""
    name: str
    description: str
    blocks: list[Block]
    recipe: dict[str, Any]
    """The fields of a job whose defaults it changes."""


class Dataset(Record):
    id: str
    """What a job gives as its `dataset`."""
    name: str
    status: Literal["ready"] = "ready"
    classes: tuple[str, ...]
    examples: int
    splits: dict[SplitName, int]
    height: int
    width: int
    channels: int


@router.get("/models")
async def list_models(paging: UsePaging) -> Page[Preset]:
    return paging.of([Preset(id=name, name=name, **vars(each)) for name, each in PRESETS.items()])


@router.get("/datasets")
async def list_datasets(paging: UsePaging) -> Page[Dataset]:
    return paging.of([_describe(name, info) for name, info in NAMED.items()])


@router.get("/datasets/{dataset_id}")
async def get_dataset(dataset_id: str) -> Dataset:
    if dataset_id not in NAMED:
        raise NotFoundError("dataset_not_found", f"There is no dataset {dataset_id!r}.")
    return _describe(dataset_id, NAMED[dataset_id])


def _describe(name: str, info: DatasetInfo) -> Dataset:
    return Dataset(
        id=name,
        name=name,
        classes=info.classes,
        examples=sum(info.splits.values()),
        splits=dict(info.splits),
        **info.image._asdict(),
    )
