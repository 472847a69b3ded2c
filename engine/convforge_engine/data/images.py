"""The one path from an image file to the pixels that a network sees, in training and prediction."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from convforge_engine.errors import EngineError

MAX_PIXELS = 70_000_000
MAX_JPEG_PIXELS = 260_000_000  # a JPEG is shrunk while it is decoded, so it takes less memory

# Not all of Pillow's: some of the others run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "ICO", "QOI")
_LATE_FORMATS = ("AVIF", "HEIF", "TGA")  # slower to load; TGA has no signature, so it comes last
_GREY_MODES = ("1", "L", "LA", "I", "F")
_TURNS = {  # what undoes each EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS
warnings.filterwarnings("ignore", module=r"PIL\.")  # about metadata; real faults raise


class UnreadableImageError(EngineError):
    """The message is the reason alone; the caller knows the file's name."""

    code = "unreadable_image"


class Original(NamedTuple):
    """An image as its file holds it, once upright."""

    height: int
    width: int
    channels: int


@dataclass(frozen=True)
class ImageRule:
    height: int
    width: int
    channels: int

    @property
    def description(self) -> str:
        return (
            "Turn the image upright by its EXIF orientation, scale it to 8 bits, lay transparency "
            f"on white, convert it to {'RGB' if self.channels == 3 else 'grey'}, and stretch the "
            f"whole frame to {self.width} wide by {self.height} high with Pillow's bilinear "
            f"filter. Open a JPEG with draft(None, {self._draft_size}) first."
        )

    @property
    def _draft_size(self) -> tuple[int, int]:
        side = 2 * max(self.height, self.width)
        return side, side

    def apply(self, content: bytes) -> NDArray[np.uint8]:
        """The pixels of an image file, as [height, width, channels]."""
        return self.decode(content)[0]

    def decode(self, content: bytes) -> tuple[NDArray[np.uint8], Original]:
        with _opened(content) as image:
            original = _original(image)
            image.draft(None, self._draft_size)
            image.load()
            turn = _TURNS.get(_orientation(image))  # after loading, which turns a TIFF itself
            flat = _flattened(image)
            if flat is not image:
                image.close()
            return self._fit(flat if turn is None else flat.transpose(turn)), original

    def fit(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The same for an image that is already an array, of one to four channels."""
        return self._fit(
            _flattened(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
        )

    def _fit(self, image: Image.Image) -> NDArray[np.uint8]:
        mode = "RGB" if self.channels == 3 else "L"
        if image.mode != mode:
            image = image.convert(mode)
        if image.size != (self.width, self.height):
            image = image.resize((self.width, self.height), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(self.height, self.width, self.channels)


def measure(content: bytes) -> Original:
    """Reads only the header, so the start of a file is often enough."""
    with _opened(content) as image:
        return _original(image)


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    if not content:
        raise UnreadableImageError("the file is empty")
    try:
        with _open(content) as image:
            limit = MAX_JPEG_PIXELS if image.format in ("JPEG", "MPO") else MAX_PIXELS
            if image.width * image.height > limit:
                raise UnreadableImageError(
                    f"its {image.width:,} x {image.height:,} pixels are over the limit of "
                    f"{limit // 10**6} megapixels"
                )
            yield image
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(
            f"it is over the limit of {MAX_JPEG_PIXELS // 10**6} megapixels"
        ) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError("it is not an image in a known format") from error
    except Exception as error:  # decoders raise all kinds on damaged input
        raise UnreadableImageError(f"it is damaged or cut short ({str(error).strip()})") from error


def _open(content: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        _register_heif()
        return Image.open(io.BytesIO(content), formats=_LATE_FORMATS)


@cache
def _register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def _orientation(image: Image.Image) -> int:
    try:
        # Not a PNG's own getexif, which decodes the pixels to look behind them.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata leaves the picture usable
        return 1


def _original(image: Image.Image) -> Original:
    grey = image.mode.partition(";")[0] in _GREY_MODES
    if image.format == "PNG" and image.mode == "RGBA":  # as which Pillow opens deep grey with alpha
        grey = any(tile.args == "LA;16B" for tile in getattr(image, "tile", ()))
    if image.mode in ("P", "PA") and image.palette:
        colours = image.palette.palette
        step = len(image.palette.rawmode or image.palette.mode)
        if image.palette.rawmode == "RGB;L":  # a plane for each colour
            grey = colours == colours[: len(colours) // 3] * 3  # type: ignore[operator]
        else:
            grey = colours[0::step] == colours[1::step] == colours[2::step]
    width, height = image.size
    if image.format != "TIFF" and _orientation(image) in (5, 6, 7, 8):  # a TIFF's size is upright
        width, height = height, width
    return Original(height, width, 1 if grey else 3)


def _flattened(image: Image.Image) -> Image.Image:
    """With 8 bits a channel, and no transparency."""
    if image.mode[0] in "IF":
        return _eight_bits(image)
    if not image.has_transparency_data:
        return image
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white


def _eight_bits(image: Image.Image) -> Image.Image:
    """Integers run to 65,535. Floats run to 1, 255 or 65,535, whichever first holds them."""
    values = np.asarray(image)
    top = 65535
    if image.mode == "F":
        values = np.nan_to_num(values)
        top = next((top for top in (1, 255) if values.max() <= top * 1.01), top)
    pixels = np.empty(values.shape, np.uint8)
    for start in range(0, len(values), 256):  # in bands, to keep the floats small
        band = values[start : start + 256]
        pixels[start : start + 256] = np.rint(band * (255 / top)).clip(0, 255)
    if "transparency" in image.info:
        pixels[values == image.info["transparency"]] = 255
    return Image.fromarray(pixels)
