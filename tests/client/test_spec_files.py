import pytest
from click import UsageError

from convforge_client import ConvforgeError
from convforge_client.cli.spec import build_request, build_sweep

TOML = """# my job
dataset = "digits"
name = "café"

[optimizer]
name = "sgd"
"""
JSON = '{\n"dataset": "digits", "name": "café", "optimizer": {"name": "sgd"}\n}\n'


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("job.toml", TOML, "utf-8"),
        ("job.toml", TOML, "utf-8-sig"),
        ("job.JSON", JSON, "utf-8-sig"),
        ("job.json", JSON, "utf-16"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_is_read_as_editors_save_it_and_options_win(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert build_request(tmp_path / name, learning_rate=0.5, dataset="mnist", name=None) == {
        "dataset": "mnist",
        "name": "café",
        "optimizer": {"name": "sgd", "learning_rate": 0.5},
    }


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("job.toml", b"epochs = 3\ndataset = digits", "line 2"),
        ("job.toml", TOML.encode("utf-16"), "Save it as UTF-8"),
        ("job.txt", JSON.encode(), "end in .json"),
        ("job.json", b'{\n"epochs": 3,}', "line 2"),
        ("job.json", b"[]", "one object"),
        ("job.toml", b'[job]\ndataset = "digits"', "convforge sweep --spec"),
    ],
)
def test_an_unreadable_file_is_refused_with_its_cause(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConvforgeError, match=words):
        build_request(tmp_path / name, learning_rate=None)


def test_fields_may_be_spelt_as_their_options_are(tmp_path):
    spec = tmp_path / "sweep.toml"
    spec.write_text('dataset = "digits"\noptimizer = "sgd"\n[grid]\nlearning_rate = [0.1, 0.2]')
    request = build_sweep(spec, ["test-augment=none,flip", "augment.flip=True,False"], None)
    assert request["optimizer"] == {"name": "sgd"}
    assert request["grid"] == {
        "optimizer.learning_rate": [0.1, 0.2],
        "test_augment": [{"shift": 0, "flip": False}, {"shift": 0, "flip": True}],
        "augment.flip": [True, False],
    }


def test_a_decimal_comma_is_not_read_as_two_values():
    with pytest.raises(UsageError, match="Write decimals"):
        build_sweep(None, ["optimizer.weight_decay=0,01"], None, dataset="digits")
