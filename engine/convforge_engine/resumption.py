"""A training run between two steps: all that it needs to go on exactly, and its file.

Order, augmentation, dropout and learning rate follow from the seed and the step's number, and the
best epoch and the patience left follow from the history, so none of them is stored.
"""

import zlib
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import BaseModel
from safetensors import SafetensorError

from convforge_engine.backend import Evaluation, State
from convforge_engine.checkpoint import Tensors, load_described, save_described
from convforge_engine.errors import InvalidModelError
from convforge_engine.network import Floats
from convforge_engine.records import Epoch


class Kept(NamedTuple):
    """An epoch's weights, and what they scored."""

    epoch: int
    parameters: Floats
    evaluation: Evaluation


@dataclass(frozen=True)
class Position:
    """The default is a run's start."""

    step: int = 0  # finished, over the whole job
    history: tuple[Epoch, ...] = ()
    epoch_seconds: float = 0.0  # so far, of the epoch under way
    epoch_loss: float = 0.0  # its finished steps' share of the epoch's mean
    devices: tuple[str, ...] = ()  # each that has trained it, once


class _Description(BaseModel):
    format_version: Literal[1]
    position: Position
    kept_epoch: int | None
    crc32: int  # of the tensors, since damaged weights would train on unnoticed


@dataclass(frozen=True, eq=False)
class Checkpoint:
    position: Position
    state: State
    kept: Kept | None  # under `keep_best`

    def to_safetensors(self) -> bytes:
        tensors = dict(vars(self.state))
        if self.kept:
            tensors |= {"kept_parameters": self.kept.parameters, **vars(self.kept.evaluation)}
        description = _Description(
            format_version=1,
            position=self.position,
            kept_epoch=self.kept.epoch if self.kept else None,
            crc32=_crc32(tensors),
        )
        return save_described(tensors, description)

    @classmethod
    def from_safetensors(cls, content: bytes) -> "Checkpoint":
        try:
            tensors, described = load_described(content, _Description)
            if described.crc32 != _crc32(tensors):
                raise ValueError("The checksum differs.")
            kept = None
            if described.kept_epoch:
                evaluation = Evaluation(tensors.pop("predictions"), tensors.pop("losses"))
                kept = Kept(described.kept_epoch, tensors.pop("kept_parameters"), evaluation)
            return cls(described.position, State(**tensors), kept)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InvalidModelError(
                "The checkpoint is damaged, or this version of convforge did not write it."
            ) from error


def _crc32(tensors: Tensors) -> int:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].data, crc)
    return crc
