"""What a training run says of itself, as it goes and at its end."""

from pydantic import BaseModel, ConfigDict

from convforge_engine.data.dataset import SplitName


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, from_attributes=True, use_attribute_docstrings=True)


class Progress(Record):
    epoch: int
    """The one under way, from 1; 0 before training starts."""
    epochs: int
    step: int
    """Steps finished, over the whole job."""
    steps: int
    seconds_left: float | None = None


class Epoch(Record):
    epoch: int
    seconds: float
    """Training alone, until the device has finished."""
    eval_seconds: float
    steps: int
    loss: float
    accuracy: float
    """From 0 to 1, on images that were not trained on."""
    balanced_accuracy: float
    balanced_loss: float
    """On the same images, with every class counting alike."""
    split: SplitName


class Score(Record):
    accuracy: float
    balanced_accuracy: float
    size: int


class Result(Record):
    accuracy: float
    balanced_accuracy: float
    split: SplitName
    split_size: int
    test: Score | None
    """Where the job has a test split beside its validation split."""
    plain_accuracy: float | None = None
    """Without `test_augment`, where the job has it."""
    kept_epoch: int
    """The epoch whose weights are the model's, and whose scores these are."""
    stopped_early: bool
    warnings: tuple[str, ...]
    train_seconds: float
    eval_seconds: float
    setup_seconds: float
    """Loading the dataset, compiling and copying to the device."""
    device: str
    weights_sha256: str
