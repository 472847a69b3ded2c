"""A trained model, and the safetensors file in which it describes itself."""

import json
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import BaseModel
from safetensors import SafetensorError

from convforge_engine.data.dataset import Digests, Normalisation, Shape
from convforge_engine.data.images import ImageRule
from convforge_engine.errors import InvalidModelError, InvalidSpecError
from convforge_engine.network import Floats, Network, build_network
from convforge_engine.spec import Block, Views

Tensors = dict[str, np.ndarray]
Described = TypeVar("Described", bound=BaseModel)


class _Description(BaseModel):
    format_version: Literal[1]
    image: Shape
    blocks: tuple[Block, ...]
    classes: tuple[str, ...]
    views: Views = Views()
    resize: str  # the image rule, in words


@dataclass(frozen=True, eq=False)
class TrainedModel:
    network: Network
    parameters: Floats
    classes: tuple[str, ...]
    normalisation: Normalisation
    trained_on: Digests | None = None  # by this model or by those it started from; sorted
    views: Views = field(default_factory=Views)  # over which its logits are averaged

    @property
    def rule(self) -> ImageRule:
        return ImageRule(*self.network.image)

    def to_safetensors(self) -> bytes:
        tensors: Tensors = {
            "input.mean": self.normalisation.mean,
            "input.deviation": self.normalisation.deviation,
            **_tensors(self.network, self.parameters),
        }
        if self.trained_on is not None:
            tensors["trained_on"] = self.trained_on
        description = _Description(
            format_version=1,
            image=self.network.image,
            blocks=self.network.blocks,
            classes=self.classes,
            views=self.views,
            resize=self.rule.description,
        )
        return save_described(tensors, description)

    @classmethod
    def from_safetensors(cls, content: bytes) -> "TrainedModel":
        try:
            tensors, described = load_described(content, _Description)
            network = build_network(described.blocks, described.image, len(described.classes))
            parameters = np.empty(network.parameter_count, np.float32)
            for name, view in _tensors(network, parameters).items():
                view[:] = tensors[name].reshape(view.shape)
            normalisation = Normalisation(tensors["input.mean"], tensors["input.deviation"])
        except (SafetensorError, InvalidSpecError, KeyError, ValueError) as error:
            raise InvalidModelError(
                "The model file is damaged, or this version of convforge did not write it."
            ) from error
        trained_on = tensors.get("trained_on")
        return cls(
            network, parameters, described.classes, normalisation, trained_on, described.views
        )


def save_described(tensors: Tensors, description: BaseModel) -> bytes:
    """The description goes in as JSON, under the metadata key `convforge`."""
    return safetensors.numpy.save(tensors, {"convforge": description.model_dump_json()})


def load_described(content: bytes, kind: type[Described]) -> tuple[Tensors, Described]:
    tensors = safetensors.numpy.load(content)
    # The library reads metadata only from a path. The header follows its own length.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return tensors, kind.model_validate_json(header["__metadata__"]["convforge"])


def _tensors(network: Network, parameters: Floats) -> dict[str, Floats]:
    """Views of the parameters, by their names in the file."""
    tensors = {}
    for layer in network.layers:
        tensors[f"{layer.name}.weight"] = layer.weights(parameters)
        tensors[f"{layer.name}.bias"] = layer.biases(parameters)
        if layer.has_norm:
            names = (f"{layer.name}.norm.{name}" for name in ("scale", "mean", "variance"))
            tensors |= zip(names, layer.norm(parameters), strict=True)
    return tensors
