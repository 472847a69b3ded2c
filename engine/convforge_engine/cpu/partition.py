"""How a step's work is cut up for threads.

The cuts follow from the network and the batch size alone, and the pieces are summed in order, so
a result does not depend on the number of threads.
"""

import math
from itertools import pairwise

from convforge_engine.network import Network
from convforge_engine.spec import Optimizer

CHUNK_FLOP = 400e6  # long enough to dwarf Python's overhead, short enough for caches
MANY_CHUNKS = 16  # past this, larger chunks gain more than further threads do
SMALLEST_CHUNK_FLOP = 30e6  # less is not worth waking a thread for
DENSE_CHUNK_IMAGES = 64  # a dense layer reads all its weights for each chunk, however small
CHUNK_VALUES = 2**22  # in one layer's map
ROUND_CHUNKS = 32
ROUND_VALUES = 2**26  # that a round's chunks hold until their gradients are summed
GRADIENT_PIECE = 2**15  # weights
PIECE_FILTERS = 32  # fewer would make a poor matrix product


def chunks(network: Network, images: int) -> list[slice]:
    """Runs of images that one thread takes through the whole network."""
    flop = network.training_flop
    dense_flop = sum(6 * layer.multiplications for layer in network.layers if layer.dense)
    aim = CHUNK_FLOP * (2 if images * flop > MANY_CHUNKS * CHUNK_FLOP else 1)
    size = max(aim, DENSE_CHUNK_IMAGES * dense_flop) / flop
    size = min(size, CHUNK_VALUES / network.largest_map)
    wanted = max(images / size, 2 if images * flop > 2 * SMALLEST_CHUNK_FLOP else 1)
    return evenly(images, 2 ** math.ceil(math.log2(wanted)))  # shares out well among cores


def rounds(network: Network, batch_size: int) -> list[list[slice]]:
    """The chunks of a batch, in groups whose gradients fit in memory together.

    Norm needs all of them at once, so there is one round of as many chunks as fit.
    """
    every = chunks(network, batch_size)
    held = share_values(network, math.ceil(batch_size / len(every)))
    size = min(ROUND_CHUNKS, math.ceil(ROUND_VALUES / held))
    if network.has_norm:
        return [evenly(batch_size, min(len(every), MANY_CHUNKS, 2 ** int(math.log2(size))))]
    return [every[start : start + size] for start in range(0, len(every), size)]


def share_values(network: Network, images: int) -> int:
    """What a chunk leaves until its round's gradients are summed."""
    return sum(
        images * (layer.fan_in + layer.filters)
        if layer.dense
        else layer.filters * (layer.fan_in + 1)
        for layer in network.layers
    )


def filter_pieces(network: Network, optimizer: Optimizer) -> list[tuple[int, slice]]:
    """Runs of a layer's filters, after its index, whose gradient one thread adds up and applies."""
    pieces = []
    for index, layer in enumerate(network.layers):
        by_size = math.ceil(layer.filters * layer.fan_in / GRADIENT_PIECE)
        parts = min(by_size, math.ceil(layer.filters / PIECE_FILTERS))
        if optimizer.name == "muon" and layer.has_norm:
            parts = 1
        pieces += [(index, filters) for filters in evenly(layer.filters, parts)]
    return pieces


def evenly(total: int, parts: int) -> list[slice]:
    parts = min(parts, total)
    return [slice(*ends) for ends in pairwise(total * part // parts for part in range(parts + 1))]
