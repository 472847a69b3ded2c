"""Times uploads through a real server, from the first byte sent until the dataset is ready."""

import argparse
import io
import os
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from convforge_client import Client, local_server

DISTINCT_PHOTOS = 8  # each file is decoded in full, so copies cost what new photos would


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="*", help="files or folders, each an upload")
    parser.add_argument("--times", type=int, help="instead upload a tar's files this many times")
    parser.add_argument("--photos", type=int, help="also upload this many 12-megapixel JPEGs")
    options = parser.parse_args()
    print("| Upload | Images | Seconds | Arrays, MB | Largest process, MB | Load before |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for path in options.paths:
            _time(_repeated(path, options.times, Path(scratch)) if options.times else path)
        if options.photos:
            _time(_photos(options.photos, Path(scratch)))


def _time(path: Path) -> None:
    load = os.getloadavg()[0]
    with tempfile.TemporaryDirectory() as data, local_server(data) as url, Client(url) as client:
        client.train("digits", type="cpu", epochs=1).wait()  # the server has finished starting
        peak = _watch_memory()
        began = time.perf_counter()
        dataset = client.upload(path)
        seconds = time.perf_counter() - began
        arrays = sum(file.stat().st_size for file in Path(data).rglob("*.images.npy"))
        print(
            f"| {path.name} | {dataset.examples:,} | {seconds:.1f} | {arrays / 1e6:,.0f} "
            f"| {peak() / 1e6:,.0f} | {load:.1f} |"
        )


def _watch_memory() -> Callable[[], int]:
    """Gives a function that stops watching and returns the most that one process held."""
    sizes = [0]
    stopped = threading.Event()

    def watch() -> None:
        while not stopped.wait(0.1):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    sizes.append(process.memory_info().rss)

    def peak() -> int:
        stopped.set()
        return max(sizes)

    threading.Thread(target=watch, daemon=True).start()
    return peak


def _repeated(source: Path, times: int, scratch: Path) -> Path:
    path = scratch / f"{times}-times-{source.name.partition('.')[0]}.tar.gz"
    with tarfile.open(source) as original, tarfile.open(path, "w:gz", compresslevel=1) as copy:
        for info in original:
            if file := original.extractfile(info):
                name, content = Path(info.name), file.read()
                for number in range(times):
                    entry = tarfile.TarInfo(name.with_stem(f"{name.stem}-{number}").as_posix())
                    entry.size = len(content)
                    copy.addfile(entry, io.BytesIO(content))
    return path


def _photos(count: int, scratch: Path) -> Path:
    """As grainy as a phone's, at about 3 MB each: a JPEG's bytes set its time to decode."""
    random = np.random.default_rng(0)
    for number in range(DISTINCT_PHOTOS):
        scene = Image.fromarray(random.integers(20, 236, (60, 80, 3), np.uint8))
        grain = random.integers(0, 14, (3024, 4032, 1), np.uint8)
        pixels = np.asarray(scene.resize((4032, 3024), Image.Resampling.BILINEAR)) + grain
        Image.fromarray(pixels).save(scratch / f"{number}.jpg", quality=90)
    for number in range(count):
        path = scratch / "photos" / f"class-{number % 2}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.hardlink_to(scratch / f"{number % DISTINCT_PHOTOS}.jpg")
    return scratch / "photos"


if __name__ == "__main__":
    main()
