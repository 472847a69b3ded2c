"""Times predictions of the `paper` model on MNIST's test images as PNG files, and checks that
they and the ONNX export agree with the job's reported accuracy."""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
from PIL import Image

from convforge_client import Client, Job, local_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=300)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        local_server(Path(scratch, "data")) as url,
        Client(url) as client,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        job = client.train("mnist", model="paper", epochs=1, seed=1)
        result = job.wait()
        arrays = np.load(io.BytesIO(http.get("/datasets/mnist/arrays").content))
        images, folder = arrays["x_test"], Path(scratch, "images")
        folder.mkdir()
        for number, image in enumerate(images):
            Image.fromarray(image[..., 0]).save(folder / f"{number:05}.png")
        files = sorted(folder.iterdir())[: options.requests]
        print(f"Load average {os.getloadavg()[0]:.1f}\n")

        _time_requests(http, job, files, "idle")
        busy = client.train("mnist", model="paper", type="cpu", epochs=100)
        next(event for event in busy.events() if getattr(event, "step", 0))
        _time_requests(http, job, files, "while a CPU job trains")
        busy.cancel()
        labels = _time_command(url, job, folder)

        session = onnxruntime.InferenceSession(job.export(Path(scratch, "model.onnx")))
        exported = session.run(None, {session.get_inputs()[0].name: images})[0].argmax(axis=1)
        accuracy = np.mean(np.array(labels) == arrays["y_test"])
        print(
            f"Accuracy: {result.accuracy:.2%} reported on {result.device}; {accuracy:.2%} predicted"
        )
        print(f"onnxruntime gives the same label for {np.sum(exported == labels):,} images")


def _time_requests(http: httpx.Client, job: Job, files: list[Path], state: str) -> None:
    times = []
    for file in files:
        began = time.perf_counter()
        http.post(f"/jobs/{job.id}/predict", files={"files": file.read_bytes()}).raise_for_status()
        times.append((time.perf_counter() - began) * 1e3)
    median, p99 = statistics.median(times), statistics.quantiles(times, n=100)[-1]
    print(f"One image over HTTP, {state}: {median:.1f} ms; p99 {p99:.1f}; the first {times[0]:.1f}")


def _time_command(url: str, job: Job, folder: Path) -> list[int]:
    command = [sys.executable, "-m", "convforge_client", "predict", job.id, str(folder), "--json"]
    began = time.perf_counter()
    output = subprocess.check_output(command, env=os.environ | {"CONVFORGE_URL": url})
    seconds = time.perf_counter() - began
    labels = [int(each["label"]) for each in json.loads(output)]
    print(f"`convforge predict` on {len(labels):,} files: {seconds:.1f} s")
    return labels


if __name__ == "__main__":
    main()
