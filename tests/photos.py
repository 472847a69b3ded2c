"""Small image files that any model tells apart: each class is noise around its own colour."""

import io

import numpy as np
from PIL import Image

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


def photos(count=12, size=(16, 16), seed=0):
    """PNG files by name, as in `red/0-3.png`, with `count` of each class."""
    random, files = np.random.default_rng(seed), {}
    for label, colour in COLOURS.items():
        for number in range(count):
            pixels = random.integers(-40, 40, (*size, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
            files[f"{label}/{seed}-{number}.png"] = file.getvalue()
    return files


def written(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def parts(files):
    """As httpx takes them."""
    return [("files", item) for item in files.items()]
