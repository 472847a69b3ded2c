"""The path from an image file to pixels, and the rule that sets their size."""

import io

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from convforge_engine.data import images, sizing
from convforge_engine.data.dataset import Shape
from convforge_engine.data.images import ImageRule, UnreadableImageError, measure
from tests.engine.data.files import encoded, photos, picture

pillow_heif.register_heif_opener()

UPRIGHT = picture(0, 48, 64)
RULE = ImageRule(48, 64, 3)


def error(pixels, expected):
    return np.abs(pixels.astype(int) - expected).mean()


@pytest.mark.parametrize(
    "kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "AVIF", "PPM", "JPEG2000", "TGA"]
)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_ordinary_format_gives_the_same_picture(kind, channels):
    pixels = UPRIGHT[..., :channels]
    assert error(ImageRule(48, 64, channels).apply(encoded(pixels, kind)), pixels) < 6


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_upright_once(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(UPRIGHT, exif=exif))))
    content = encoded(UPRIGHT, kind, exif=exif.tobytes())
    pixels, original = ImageRule(expected.height, expected.width, 3).decode(content)
    assert error(pixels, np.asarray(expected)) < 6
    assert original == measure(content) == (expected.height, expected.width, 3)


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [("PNG", "u2", 65535), ("TIFF", ">u2", 65535), ("PPM", "u2", 65535), ("TIFF", "f4", 1)],
)
def test_deep_grey_is_scaled_not_clipped(kind, dtype, white):
    grey = UPRIGHT[..., :1]
    content = encoded((grey * (white / 255)).astype(dtype), kind)
    assert np.array_equal(ImageRule(48, 64, 1).apply(content), grey)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
def test_transparency_is_laid_on_white(kind):
    half_clear_black = np.full((8, 8, 4), (0, 0, 0, 128), np.uint8)
    assert error(RULE.apply(encoded(half_clear_black, kind)), 127) <= 1


@pytest.mark.parametrize("kind", ["PNG", "GIF", "BMP", "TIFF"])
@pytest.mark.parametrize(("palette", "channels"), [([9, 9, 9, 70, 70, 70], 1), ([9, 9, 0] * 2, 3)])
def test_a_palette_of_greys_is_grey(kind, palette, channels):
    image = Image.fromarray(np.eye(8, dtype=np.uint8))
    image.putpalette(palette)
    assert measure(encoded(image, kind)).channels == channels


def test_the_whole_frame_is_kept():
    framed = np.pad(np.zeros((600, 1400), np.uint8), 100, constant_values=255)
    pixels = ImageRule(32, 32, 1).apply(encoded(framed, "JPEG"))
    assert min(pixels[[0, -1]].min(), pixels[:, [0, -1]].min()) > 250


def test_an_image_over_the_pixel_limit_is_refused_from_its_header(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 3000)
    with pytest.raises(UnreadableImageError, match="64 x 48 pixels are over the limit"):
        RULE.apply(encoded(UPRIGHT)[:100])


@pytest.mark.parametrize(
    ("sizes", "size", "expected"),
    [
        ([(20, 30)] * 4, None, (20, 30, 3)),
        ([(28, 28)] * 3 + [(500, 400)], None, (28, 28, 3)),
        ([(300, 400)] * 4, None, (96, 128, 3)),
        ([(300, 400), (400, 300)] * 2, None, (128, 128, 3)),
        ([(3, 900)] * 4, None, (3, 128, 3)),
        ([(20, 30)] * 4, 40, (40, 40, 3)),
        ([(20, 30)] * 4, Shape(10, 12, 1), (10, 12, 1)),
    ],
)
def test_the_size_is_the_median_reduced_unless_one_is_given(upload, sizes, size, expected):
    files = {f"{at % 2}/{at}.png": encoded(picture(at, *shape)) for at, shape in enumerate(sizes)}
    summary, dataset = upload(files, size=size)
    assert dataset.info.image == expected
    assert summary.resized == sum(shape != expected[:2] for shape in sizes)
    train = dataset.splits["train"]
    rule = ImageRule(*dataset.info.image)
    assert np.array_equal(train.images[0], rule.apply(files[train.name(0)]))


def test_a_large_set_gets_smaller_images(upload, monkeypatch):
    monkeypatch.setattr(sizing, "LARGE_SET", 3)
    files = {f"{at % 2}/{at}.png": encoded(picture(at, 300, 400)) for at in range(4)}
    assert upload(files)[1].info.image == (48, 64, 3)


def test_one_colour_image_among_many_grey_ones_keeps_its_colour(upload):
    files = {f"{at % 2}/{at:03}.png": encoded(picture(at, channels=1)) for at in range(300)}
    assert upload(files | {"0/001.png": encoded(picture(0))})[0].channels == 3


def test_an_unreadable_image_is_named_and_does_not_set_the_size(upload):
    broken = {f"a/cut{at}.jpg": encoded(picture(0, 200, 200), "JPEG")[:-300] for at in range(9)}
    others = {"a/page.jpg": b"<html>", "b/empty.png": b"", "b/notes.md": b"not an image"}
    summary, _ = upload(photos("a", "b") | broken | others)
    assert (summary.examples, summary.height) == (6, 8)
    assert [skipped.file for skipped in summary.skipped] == [*broken, "a/page.jpg", "b/empty.png"]
