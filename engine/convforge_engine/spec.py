"""What a user asks for: the network's blocks and the training recipe."""

import secrets
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

MAX_BLOCKS = 32
MAX_SHIFT = 64
MAX_SEED = 2**32 - 1


class Strict(BaseModel):
    """Refuses unknown fields, and values of another type such as `"5"` or `true` for 5."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )


Activation = Literal["relu", "gelu"]


class Conv(Strict):
    """Convolution, max pool, batch norm, the activation, then the residual."""

    type: Literal["conv"] = "conv"
    filters: int = Field(ge=1, le=1024)
    kernel: int = Field(default=3, ge=1, le=7)
    """The height and width of a filter."""
    padding: Literal["valid", "same"] = "same"
    """`same` pads with zeros; an even kernel gets its extra row below and column on the right."""
    pool: int = Field(default=2, ge=1, le=3)
    """The side of the pooling window, or 1 for none. Leftover rows and columns are dropped."""
    norm: bool = False
    """Standardise each channel over the batch, then give it a trained scale and bias."""
    activation: Activation = "relu"
    residual: int = Field(default=0, ge=0, le=MAX_BLOCKS)
    """Add the input of the last N conv blocks, this one included, to the output; 0 for none."""
    init: Literal["random", "identity"] = "random"
    """With `identity`, the first filters start by passing on one input channel each."""


class GlobalPool(Strict):
    """Reduces each channel of the conv block before it to one value."""

    type: Literal["global_pool"] = "global_pool"
    mode: Literal["max", "average"] = "max"


class Dense(Strict):
    """A fully connected layer, the activation, then dropout."""

    type: Literal["dense"] = "dense"
    units: int = Field(ge=1, le=8192)
    dropout: float = Field(default=0.0, ge=0, le=0.9)
    """The share of outputs that each training step zeroes."""
    activation: Activation = "relu"


Block = Annotated[Conv | GlobalPool | Dense, Field(discriminator="type")]
PresetName = Literal["paper", "lenet", "sprint", "vgg", "photo", "resnet9", "cifar"]
Model = Annotated[
    Annotated[PresetName, Tag("preset")]
    | Annotated[list[Block], Field(max_length=MAX_BLOCKS), Tag("blocks")],
    Discriminator(lambda model: "preset" if isinstance(model, str) else "blocks"),
]


class Optimizer(Strict):
    """Fields left out come from the model's recipe, or else suit the named optimizer."""

    name: Literal["adamw", "sgd", "muon"] = "adamw"
    """`muon` trains the filters of conv blocks with `norm`, and leaves the rest to AdamW."""
    learning_rate: float = Field(default=0.003, gt=0, le=1e6)
    """The peak rate, reached at the end of the warm-up."""
    momentum: float = Field(default=0.8, ge=0, le=0.9999)
    """SGD's and Muon's momentum, and AdamW's first beta."""
    beta2: float = Field(default=0.95, ge=0, le=0.99999)
    """AdamW's second beta."""
    nesterov: bool = True
    """Whether SGD and Muon look ahead along their momentum."""
    weight_decay: float = Field(default=0.01, ge=0, le=10)
    """AdamW shrinks the weights directly; SGD adds the decay to the gradient."""
    adamw_share: float = Field(default=0.01, gt=0, le=1e3)
    """Beside Muon: the share of the learning rate that AdamW gives weights and norms' scales."""
    bias_share: float = Field(default=0.1, gt=0, le=1e3)
    """Beside Muon: the share that AdamW gives biases."""


class Augment(Strict):
    """Random changes to each training image, which differ every time it is used."""

    shift: int = Field(default=0, ge=0, le=MAX_SHIFT)
    """Move by up to this many pixels along each axis, repeating the edge."""
    flip: bool = False
    """Mirror each image left to right in every other epoch, half of them at a time."""
    brightness: float = Field(default=0.0, ge=0, le=2)
    """Add or take away up to this many standard deviations of the pixels."""
    contrast: float = Field(default=0.0, ge=0, le=1)
    """Stretch or shrink the pixels' distance from their mean by up to this share."""
    cutout: int = Field(default=0, ge=0, le=1024)
    """Blank out a square with this side, centred on a random pixel."""


class Views(Strict):
    """Test-time augmentation: the finished model averages its logits over views of an image."""

    shift: int = Field(default=0, ge=0, le=MAX_SHIFT)
    """Also look at it moved this many pixels each way along the diagonal."""
    flip: bool = False
    """Also look at the mirror image of each view."""

    @property
    def changes(self) -> list[tuple[int, bool]]:
        """Each view's offset along both axes, and whether it is mirrored."""
        offsets = (0, self.shift, -self.shift) if self.shift else (0,)
        mirrorings = (False, True) if self.flip else (False,)
        return [(offset, mirrored) for offset in offsets for mirrored in mirrorings]


class TrainingSpec(Strict):
    """A network and its recipe. `presets.complete` fills in what the user left out."""

    model: Model | None = None
    """A preset, which brings its own recipe, or blocks. Left out, it suits the dataset."""
    epochs: int = Field(default=5, ge=1, le=10_000)
    batch_size: int = Field(default=128, ge=1, le=8192)
    seed: int = Field(default_factory=lambda: secrets.randbelow(2**31), ge=0, le=MAX_SEED)
    """Sets the initial weights, order, augmentation and dropout. Left out, it is random."""
    optimizer: Optimizer = Optimizer()
    warmup: float = Field(default=0.15, ge=0, le=1)
    """The share of the steps over which the learning rate rises from zero."""
    decay: Literal["linear", "cosine", "none"] = "linear"
    """How the learning rate falls to zero after the warm-up."""
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    augment: Augment = Augment()
    test_augment: Views = Views()
    class_weights: Literal["balanced", "none"] = "none"
    """`balanced` makes each class count alike in the loss. Left out, it is on for uneven ones."""
    keep_best: bool = False
    """Keep the epoch with the lowest class-balanced validation loss, rather than the last."""
    patience: int | None = Field(default=None, ge=1, le=10_000)
    """Stop after this many epochs in a row without a lower class-balanced validation loss."""
    validation_fraction: float | None = Field(default=None, gt=0, le=0.9)
    """The share of the training images to hold out, unless the files give a validation split."""
