"""The preset networks that a job can name."""

from typing import Any

from fastapi import APIRouter

from convforge_engine.presets import PRESETS
from convforge_engine.records import Record
from convforge_engine.spec import Block
from convforge_server.records import Page
from convforge_server.routes.parameters import UsePaging

router = APIRouter(tags=["presets"])


class Preset(Record):
    id: str
    """What a job gives as its `model`."""
    name: str
    description: str
    blocks: list[Block]
    recipe: dict[str, Any]
    """The fields of a job whose defaults it changes."""


@router.get("/models")
async def list_models(paging: UsePaging) -> Page[Preset]:
    return paging.of([Preset(id=name, name=name, **vars(each)) for name, each in PRESETS.items()])
