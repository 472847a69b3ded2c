"""A trained model as a safetensors file that describes itself."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import safetensors.numpy
from pydantic import BaseModel

from convforge_engine.data.dataset import Normalisation, Shape
from convforge_engine.network import Floats, Network
from convforge_engine.spec import Block


class _Description(BaseModel):
    """Stored as JSON under the metadata key `convforge`."""

    format_version: Literal[1]
    image: Shape
    blocks: tuple[Block, ...]
    classes: tuple[str, ...]


@dataclass(frozen=True)
class TrainedModel:
    network: Network
    parameters: Floats
    classes: tuple[str, ...]
    normalisation: Normalisation

    def to_safetensors(self) -> bytes:
        tensors: dict[str, np.ndarray] = {
            "input.mean": self.normalisation.mean,
            "input.deviation": self.normalisation.deviation,
        }
        for layer in self.network.layers:
            tensors[f"{layer.name}.weight"] = layer.weights(self.parameters)
            tensors[f"{layer.name}.bias"] = layer.biases(self.parameters)
        description = _Description(
            format_version=1,
            image=self.network.image,
            blocks=self.network.blocks,
            classes=self.classes,
        )
        return safetensors.numpy.save(tensors, {"convforge": description.model_dump_json()})
