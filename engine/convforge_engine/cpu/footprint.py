"""How much memory a job takes on the CPU, and how much there is."""

from contextlib import suppress
from pathlib import Path

import psutil

from convforge_engine.cpu import partition
from convforge_engine.cpu.operations import BAND_VALUES
from convforge_engine.network import Layer, Network

STATE_COPIES = 10  # of the parameters: the state and its gradient, a checkpoint and its file
CONTROL_GROUP = Path("/sys/fs/cgroup")


def bytes_needed(network: Network, batch_size: int, threads: int) -> int:
    """An estimate, apart from the dataset. Norm keeps the maps of the whole batch at once."""
    chunks = partition.rounds(network, batch_size)[0]
    images, working = -(-chunks[-1].stop // len(chunks)), min(threads, len(chunks))
    kept = sum(_kept(layer, images) for layer in network.layers)
    kept += images * (network.image.size + 2 * max(layer.output.size for layer in network.layers))
    scratch = max(_scratch(layer, images) for layer in network.layers)
    shared = len(chunks) * partition.share_values(network, images)
    waiting = len(chunks) if network.has_norm else working
    values = STATE_COPIES * network.parameter_count + shared + waiting * kept + working * scratch
    return int(4 * values)


def bytes_available() -> int:
    """The machine's, or what is left under a container's limit. File caches can be dropped."""
    available: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no control group, or no limit
        limit = int((CONTROL_GROUP / "memory.max").read_text())
        used = dict(map(str.split, (CONTROL_GROUP / "memory.stat").read_text().splitlines()))
        return min(available, limit - int(used["anon"]) - int(used["shmem"]))
    return available


def _kept(layer: Layer, images: int) -> float:
    """The values in a `Trace`: padded inputs, patches if they are few, then pooled maps."""
    extra = layer.kernel - 1
    height, width, depth = layer.input
    padded = layer.same * (height + extra) * (width + extra) * depth
    patches = images * layer.multiplications // layer.filters
    maps = (2.25 + layer.has_norm) * layer.output.size  # a place takes a byte
    return images * (padded + maps) + patches * (patches <= BAND_VALUES)


def _scratch(layer: Layer, images: int) -> float:
    """What one layer's passes hold for a moment."""
    row = images * layer.multiplications // layer.filters // layer.output.height
    band = min(max(row, BAND_VALUES), row * layer.output.height)
    maps = 2 * layer.unpooled.size + 3 * layer.output.size + layer.input.size
    return images * maps + 2 * band + 2 * layer.filters * layer.fan_in
