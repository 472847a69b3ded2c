"""Refuses a job that cannot fit in a device's memory, and finds one like it that would."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from convforge_engine.data.dataset import Shape
from convforge_engine.errors import InvalidSpecError, OutOfMemoryError
from convforge_engine.network import Network, build_network

BytesNeeded = Callable[[Network, int], int]  # for a network and a batch size

SIDES = (1024, 768, 512, 384, 256, 192, 128, 96, 64, 48, 32, 24, 16)  # longer sides to suggest


def check_fits(
    network: Network, batch_size: int, bytes_needed: BytesNeeded, available: int, device: str
) -> None:
    """Raises `OutOfMemoryError`. `bytes_needed` is also asked about smaller batches and images."""
    needed = bytes_needed(network, batch_size)
    if needed <= available:
        return

    def fits(network: Network, batch_size: int) -> bool:
        return batch_size >= network.smallest_batch and (
            bytes_needed(network, batch_size) <= available
        )

    def largest_batch(network: Network) -> int | None:
        powers = (2**power for power in reversed(range((batch_size - 1).bit_length())))
        return next((size for size in powers if fits(network, size)), None)

    smaller, ways = list(_on_smaller_images(network)), []
    if size := largest_batch(network):
        ways.append(f"a batch_size of {size}")
    if other := next((each for each in smaller if fits(each, batch_size)), None):
        ways.append(_images(other))
    if not ways:
        both = ((each, largest_batch(each)) for each in smaller)
        each_way = (f"a batch_size of {size} with {_images(each)}" for each, size in both if size)
        ways.append(next(each_way, ""))
    advice = f"It would fit with {', or with '.join(ways)}." if ways[0] else "Use a smaller model."
    raise OutOfMemoryError(
        f"This job needs about {_amount(needed)} of memory, and {device} has "
        f"{_amount(available)} free. {advice}"
    )


def _on_smaller_images(network: Network) -> Iterator[Network]:
    height, width, channels = network.image
    for side in SIDES:
        if (scale := side / max(height, width)) < 1:
            image = Shape(max(1, round(height * scale)), max(1, round(width * scale)), channels)
            with suppress(InvalidSpecError):
                yield build_network(network.blocks, image, network.classes)


def _images(network: Network) -> str:
    return f"the images uploaded at a size of {'x'.join(map(str, network.image))}"


def _amount(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"
