"""How large an evaluation's batch is, and about how much GPU memory a job takes."""

from convforge_engine.cuda.geometry import VECTOR_BYTES, divide_up
from convforge_engine.cuda.layout import ParameterLayout, convolutions_of
from convforge_engine.cuda.operations import is_activated_apart
from convforge_engine.data.dataset import Dataset
from convforge_engine.network import Network
from convforge_engine.spec import TrainingSpec

EVALUATION_VALUES = 2**26  # in one layer, for one batch
MAX_EVALUATION_BATCH = 2048
EVALUATIONS = 2  # each has its own maps: of every epoch, and of the test split or all views
PARAMETER_BYTES = 4 + 2 + 2 * 4 + 4  # itself, its fp16 copy, two moments and a partial gradient
MUON_BYTES = 4 + 2 * 2
SPARE_BYTES = 2**28  # for further partial sums, gathered batches, kernels and graphs


def evaluation_batch(network: Network, images: int, views: int) -> int:
    """As large as memory comfortably allows, in batches of nearly equal size.

    It has room for all views of a whole number of images.
    """
    most = max(1, min(MAX_EVALUATION_BATCH, EVALUATION_VALUES // network.largest_map))
    return views * int(divide_up(divide_up(images, divide_up(images, most)), views))


def bytes_needed(spec: TrainingSpec, dataset: Dataset, network: Network, batch_size: int) -> int:
    """For this job with another network or batch size. It needs no planning, so it is quick."""
    views = len(spec.test_augment.changes)
    evaluated = evaluation_batch(network, len(dataset.splits[dataset.scored_split]), views)
    evaluations = (EVALUATIONS + (views > 1)) * evaluated * _image_bytes(network, training=False)
    per_parameter = PARAMETER_BYTES + MUON_BYTES * (spec.optimizer.name == "muon")
    images = sum(map(len, dataset.splits.values()))
    return (
        batch_size * _image_bytes(network, training=True)
        + evaluations
        + per_parameter * ParameterLayout(network).count
        + images * (network.image.size + 16)
        + SPARE_BYTES
    )


def _image_bytes(network: Network, training: bool) -> int:
    convolutions = convolutions_of(network, 1)
    vectors = 2.0 * convolutions[0].input.vectors
    for layer, convolution in zip(network.layers, convolutions, strict=True):
        maps = 1 + is_activated_apart(layer, training)
        vectors += convolution.output.vectors * (
            2 * maps + (layer.pool > 1) / 2 if training else maps
        )
    return int(VECTOR_BYTES * vectors)
