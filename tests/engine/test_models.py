"""A trained model's files, and predictions from them."""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from convforge_engine.checkpoint import TrainedModel
from convforge_engine.cpu.device import Cpu
from convforge_engine.data.dataset import Shape
from convforge_engine.data.images import UnreadableImageError
from convforge_engine.errors import InvalidModelError
from convforge_engine.export import export
from convforge_engine.prediction import Predictor
from convforge_engine.spec import Conv, Dense, TrainingSpec
from convforge_engine.training import train
from tests.engine.data.files import encoded
from tests.engine.random_networks import random_case, random_dataset

DATASET = random_dataset(Shape(9, 12, 3), classes=5, train_count=100, test_count=200)
DOCS = Path(__file__).parents[2] / "docs/models.md"


@pytest.fixture(scope="module")
def finished():
    """Half trained, so that it makes mistakes."""
    spec = TrainingSpec(model=[Conv(filters=4), Dense(units=9)], epochs=2, batch_size=16, seed=1)
    *_, finished = train(spec, DATASET, Cpu(2))
    assert 0.3 < finished.result.accuracy < 0.95
    return finished


def untrained(case, classes=None):
    classes = classes or case.dataset.classes
    return TrainedModel(
        case.network,
        case.state().parameters,
        classes,
        case.dataset.normalisation,
        views=case.spec.test_augment,
    )


def test_predicting_the_scored_images_gives_the_reported_figures(finished):
    model, test = (
        TrainedModel.from_safetensors(finished.model.to_safetensors()),
        DATASET.splits["test"],
    )

    predictions = Predictor(model).predict([encoded(image) for image in test.images])

    labels = np.array([model.classes.index(each.label) for each in predictions])
    assert np.mean(labels == test.labels) == finished.result.accuracy
    for mistake in finished.report.mistakes:
        prediction = predictions[mistake.index]
        assert prediction.label == mistake.predicted
        assert prediction.probabilities[mistake.label] == pytest.approx(
            mistake.label_probability, rel=1e-4
        )


def test_an_unreadable_file_keeps_its_place_and_spoils_no_other(finished):
    predictor = Predictor(finished.model)
    first, second = map(encoded, DATASET.splits["test"].images[:2])

    outcomes = predictor.predict([b"", first, b"text", first[:60], io.BytesIO(second)])

    failed = [isinstance(each, UnreadableImageError) for each in outcomes]
    assert failed == [True, False, True, True, False]
    alone = predictor.predict([second])[0].probabilities
    assert outcomes[4].probabilities == pytest.approx(alone, rel=1e-5)
    assert predictor.predict([]) == []


def test_threads_share_a_predictor(finished):
    predictor, files = Predictor(finished.model), list(map(encoded, DATASET.splits["test"].images))
    batches = [files[start : start + 10] for start in range(0, 200, 10)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(predictor.predict, batches)) == list(map(predictor.predict, batches))


@pytest.mark.parametrize("rich", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_both_exports_compute_what_the_model_does(seed, rich):
    case = random_case(seed, rich=rich)
    model, images = untrained(case), case.dataset.splits["test"].images
    expected = Predictor(model).probabilities(images)

    loaded = TrainedModel.from_safetensors(export(model, "safetensors"))
    content = export(model, "onnx")

    assert np.array_equal(Predictor(loaded).probabilities(images), expected)
    onnx.checker.check_model(content, full_check=True)
    [probabilities] = onnxruntime.InferenceSession(content).run(None, {"images": images})
    np.testing.assert_allclose(probabilities, expected, rtol=1e-4, atol=1e-7)


def test_an_export_does_not_show_which_images_were_trained_on(finished):
    digest = DATASET.splits["train"].digests[0].tobytes()
    assert digest in finished.model.to_safetensors()
    assert digest not in export(finished.model, "safetensors") + export(finished.model, "onnx")


def run_snippet(containing):
    blocks = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)
    [code] = [block for block in blocks if containing in block]
    exec(code, variables := {})
    return variables


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("size", "orientation"), [((900, 1200), 6), ((700, 300), 1), ((5, 7), 3)])
def test_the_documented_snippets_go_from_a_jpeg_to_the_same_label(
    size, orientation, channels, tmp_path, monkeypatch, capsys
):
    case = next(
        case
        for case in map(random_case, range(1000))
        if case.network.image.channels == channels and case.network.layers[0].name == "conv0"
    )
    model = untrained(case, tuple(f'猫, "{name}"' for name in case.dataset.classes))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    patches = Image.fromarray(DATASET.splits["test"].images[0]).resize(size)
    photo = encoded(np.asarray(patches), "JPEG", exif=exif)
    monkeypatch.chdir(tmp_path)
    Path("photo.jpg").write_bytes(photo)
    for file_format in ("onnx", "safetensors"):
        Path(f"model.{file_format}").write_bytes(export(model, file_format))
    [expected] = Predictor(model).predict([photo])

    variables = run_snippet("InferenceSession")
    run_snippet("Predictor(")

    assert np.array_equal(variables["pixels"][0], model.rule.apply(photo))
    assert capsys.readouterr().out.splitlines() == [expected.label] * 2
    metadata = variables["session"].get_modelmeta().custom_metadata_map
    assert metadata["resize"] == model.rule.description
    assert json.loads(metadata["classes"]) == list(model.classes)
    assert run_snippet("safe_open")["filters"].shape[1] == channels


MODEL_FILE = untrained(random_case(1)).to_safetensors()
HEADER_END = 8 + int.from_bytes(MODEL_FILE[:8], "little")


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.integers(0, HEADER_END), st.sampled_from(b'\x000129"x,'), st.booleans())
def test_a_damaged_model_file_is_refused_or_still_works(place, byte, cut):
    content = MODEL_FILE[:place] + bytes([byte]) + (b"" if cut else MODEL_FILE[place + 1 :])
    try:
        model = TrainedModel.from_safetensors(content)
    except InvalidModelError:
        return
    images = np.zeros((1, *model.network.image), np.uint8)
    assert Predictor(model).probabilities(images).sum() == pytest.approx(1)
