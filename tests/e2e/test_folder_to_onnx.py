import io

import numpy as np
import onnxruntime
from PIL import Image

from tests.photos import written


def test_predictions_and_the_export_agree_with_the_reported_accuracy(client, http, tmp_path):
    """On JPEGs that are resized, and noisy enough for the model to make mistakes."""
    random, files = np.random.default_rng(0), {}
    for number in range(400):
        split, label = "train" if number < 200 else "test", number % 2
        pixels = np.clip(
            random.normal(120 + 8 * label + random.normal(0, 5), 30, (30, 40, 3)), 0, 255
        )
        Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
        files[f"{split}/{label}/{number:03}.jpg"] = file.getvalue()
    job = client.train(written(tmp_path / "photos", files), size=12, epochs=3, seed=1)
    job.wait()
    report = job.report()["test"] or job.report()
    predictions = job.predict(tmp_path / "photos" / "test")
    wrong = {each.file for each in predictions if each.label != each.file.split("/")[-2]}
    assert 0.5 < 1 - len(wrong) / 200 == report["accuracy"] < 1
    assert {f"{tmp_path}/photos/{each['file']}" for each in report["mistakes"]} <= wrong

    images = np.load(io.BytesIO(http.get(f"/datasets/{job.spec['dataset']}/arrays").content))
    session = onnxruntime.InferenceSession(job.export(tmp_path / "model.onnx"))
    probabilities = session.run(None, {session.get_inputs()[0].name: images["x_test"]})[0]
    assert [str(index) for index in probabilities.argmax(1)] == [each.label for each in predictions]
