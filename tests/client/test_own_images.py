"""Folders as people have them, through the client and the CLI."""

import csv
import json
import os
import re
import sys

import pytest

from convforge_client import ConvforgeError
from convforge_client.folders import walk
from convforge_client.multipart import Multipart
from tests.live_server import QUICK
from tests.photos import photos, written

RENAMED = {"blue": '=1+1 "é";%', "green": "[red]\x1b[2J", "red": "猫"}


def test_a_folder_is_trained_on_reported_and_used_with_its_names_as_text(cli, client, tmp_path):
    files = photos(size=(300, 400), count=8) | {"red/bad.jpg": b"no image"}
    folder = written(tmp_path / "my photos", files)
    for label, name in RENAMED.items():
        (folder / label).rename(folder / name)
    trained = cli("train", folder, "--size=8", "--epochs=20", "--seed=1")
    [job] = client.jobs()
    assert (trained.returncode, trained.stderr) == (0, "")
    assert "8 x 8 colour; 24 images resized, from a median of 400 x 300" in trained.stdout
    assert "猫/bad.jpg: " in trained.stdout
    assert sorted(client.dataset("my photos").classes) == sorted(RENAMED.values())

    report = cli("report", job.id).stdout
    assert re.search(r"^\[red\]\\x1b\[2J +(\d) of \1 +100.0% \(", report, re.MULTILINE)

    (folder / "notes.txt").write_text("not an image")
    done = cli("predict", job.id, folder, "--csv")
    rows = list(csv.DictReader(done.stdout.splitlines()))
    assert (done.returncode, len(rows)) == (1, len(files))
    assert "bad.jpg" in done.stderr
    assert {row["label"] for row in rows} == {'\'=1+1 "é";%', "[red]\\x1b[2J", "猫", ""}
    assert "\x1b" not in trained.stdout + report + cli("predict", job.id, folder).stdout

    assert cli("delete", "my photos").returncode == 0
    assert all(dataset.built_in for dataset in client.datasets())


def test_output_for_programs_holds_nothing_of_the_upload(cli, tmp_path):
    done = cli("train", written(tmp_path, photos()), "--epochs=1", "--json")
    assert json.loads(done.stdout)["status"] == "succeeded"
    assert "36 images in 3 classes" in done.stderr


def test_links_are_followed_and_what_cannot_be_sent_is_reported(client, tmp_path):
    real, linked = (
        written(tmp_path / "real", photos() | {"red/.git/a.png": b""}),
        tmp_path / "linked",
    )
    linked.mkdir()
    for folder in real.iterdir():
        (linked / folder.name).symlink_to(folder)
    (real / "red" / "loop").symlink_to(linked)
    (real / "red" / "gone.png").symlink_to("nowhere")
    os.mkfifo(real / "red" / "pipe.png")
    dataset = client.upload(linked)
    assert dataset.class_counts == {"blue": 12, "green": 12, "red": 12}
    assert [each.file for each in dataset.skipped] == ["red/gone.png", "red/pipe.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_classes_stay_apart_when_their_names_are_not_utf_8(client, tmp_path):
    written(tmp_path, photos())
    for label, name in (("blue", b"caf\xe8"), ("red", b"caf\xe9")):
        (tmp_path / label).rename(tmp_path / os.fsdecode(name))
    assert client.upload(tmp_path).class_counts == {"caf%E8": 12, "caf%E9": 12, "green": 12}


def test_several_paths_keep_the_folders_that_tell_them_apart(client, tmp_path):
    written(tmp_path, photos())
    assert client.upload([tmp_path / "red", tmp_path / "blue"]).classes == ["blue", "red"]
    assert client.upload(tmp_path.glob("*/*-1*.png")).examples == 9


def test_a_built_in_name_wins_over_a_folder_and_a_path_never_becomes_a_name(
    client, tmp_path, monkeypatch
):
    monkeypatch.chdir(written(tmp_path / "digits", photos()).parent)
    assert client.train("digits", **QUICK).spec["dataset"] == "digits"
    assert client.train("./digits", **QUICK).image["height"] == 16
    with pytest.raises(ConvforgeError, match="no file or folder"):
        client.train("./digit")
    with pytest.raises(ConvforgeError, match="size is for a path"):
        client.train("digits", size=4)


@pytest.mark.parametrize("later", [b"ab", b"abcd"])
def test_a_file_that_changes_is_not_sent_in_part(tmp_path, later):
    (tmp_path / "a").write_bytes(b"abc")
    body = Multipart([("a", file) for file in walk(str(tmp_path))])
    (tmp_path / "a").write_bytes(later)
    with pytest.raises(ConvforgeError, match="changed"):
        list(body.chunks())


def test_a_job_itself_may_be_the_parent(client, tmp_path):
    folder = written(tmp_path / "colours", photos())
    first = client.train(folder, **QUICK)
    first.wait()
    assert client.train(folder, parent=first, epochs=1).spec["parent"] == first.id
