"""A folder of more files than the browser may have open."""

import shlex

import pytest
from playwright.sync_api import sync_playwright

from tests.photos import photos, written

OPEN_FILES = 400


@pytest.fixture(scope="module")
def browser(chromium, tmp_path_factory):
    limited = tmp_path_factory.mktemp("browser") / "chromium"
    limited.write_text(f'#!/bin/sh\nulimit -n {OPEN_FILES}\nexec {shlex.quote(chromium)} "$@"\n')
    limited.chmod(0o700)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=limited)


def test_every_file_arrives_under_its_own_name(tab, http, tmp_path):
    awkward = ['red/say "hi"; é.png', "red/two\nlines.png", "red/50%25.png"]
    files = photos(OPEN_FILES // 2, size=(8, 8)) | dict.fromkeys(awkward, b"not an image")
    tab.open("datasets")
    tab.drop(written(tmp_path / "many", files))
    tab.has_status("ready")
    dataset = http.get(f"/datasets/{tab.shown_id}").json()
    assert dataset["examples"] == len(files) - len(awkward)
    assert {each["file"].removeprefix("many/") for each in dataset["skipped"]} == set(awkward)
