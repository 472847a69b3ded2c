"""The dashboard in real Chromium, against a real server."""

import csv
import io
import json
import re
from itertools import chain

from playwright.sync_api import expect

from convforge_server.records import Caller
from convforge_server.store.database import open_postgres, open_sqlite
from convforge_server.store.tokens import Tokens
from tests.live_server import ENDLESS, QUICK, under_way, until
from tests.photos import photos, written

MARKUP = "<img src=x onerror=alert(1)>"


def points(tab):
    """How many epochs each line of the first chart has."""
    lines = tab.page.locator(".plot").first.locator("polyline")
    return lines.evaluate_all("lines => lines.map(line => line.points.length)")


def loaded(pictures, count):
    expect(pictures).to_have_count(count)
    until(lambda: pictures.evaluate_all("all => all.every(image => image.naturalWidth === 16)"))


def test_from_a_dropped_folder_to_a_classified_image(tab, http, tmp_path):
    files = photos() | {"red/broken.png": b"not an image", "red/.DS_Store": b"clutter"}
    tab.open()
    expect(tab.text("No jobs yet")).to_be_visible()
    tab.press("Upload a dataset")
    tab.drop(written(tmp_path / "colours", files))
    tab.has_status("ready")
    expect(tab.page.locator(".share")).to_have_text(["blue12", "green12", "red12"])
    loaded(tab.page.locator(".strip img"), 36)
    expect(tab.field("Skipped files").locator("tbody tr")).to_have_text([re.compile("red/broken")])

    blocker = http.post("/jobs", json=ENDLESS | {"dataset": "digits"}).json()["id"]
    tab.press("Train")
    tab.fill(epochs=8, name="colours, first try")
    tab.press("Start training")
    expect(tab.text("1 job is ahead.")).to_be_visible()
    assert points(tab) == []
    http.post(f"/jobs/{blocker}/cancel")
    tab.has_status("succeeded")
    until(lambda: points(tab) == [8])
    job = http.get(f"/jobs/{tab.shown_id}").json()
    expect(tab.page.locator(".readout").first).to_contain_text(f"{job['history'][-1]['loss']:.4f}")
    counts = chain(*http.get(f"/jobs/{job['id']}/report").json()["confusion"])
    expect(tab.page.locator(".matrix tbody td")).to_have_text(list(map(str, counts)))

    new = written(tmp_path / "new", photos(1, seed=9) | {"notes.txt": b"text"})
    tab.drop(new / "green/9-0.png", new / "notes.txt", new / "red/9-0.png")
    expect(tab.page.locator(".answer li:first-child bdi")).to_have_text(["green", "red"])
    expect(tab.page.locator(".answers .error")).to_contain_text("notes.txt")
    assert tab.download("↓ safetensors") == http.get(f"/jobs/{job['id']}/model").content


def test_epochs_arrive_and_the_keyboard_pauses_resumes_and_cancels(tab, client):
    job, keys = client.train("digits", **ENDLESS), tab.page.keyboard
    tab.open()
    tab.page.locator(".workers").get_by_role("link", name=job.id).press("Enter")
    [seen] = until(lambda: any(points(tab)) and points(tab))
    until(lambda: points(tab) > [seen])
    tab.page.get_by_role("button", name="Pause").press("Enter")
    tab.has_status("paused")
    until(lambda: points(tab) == [len(job.refresh().history)])
    keys.press("Enter")  # the focus has stayed, through every update
    tab.has_status("running")
    for key in ("Tab", "Enter", "Tab", "Enter"):
        keys.press(key)
    tab.has_status("cancelled")
    tab.page.locator(".plot").first.press("Home")
    expect(tab.page.locator(".readout .muted")).to_have_text(["epoch 1"] * 3)


def test_a_hidden_or_left_page_frees_its_connection(tab, client):
    job, open_streams = under_way(client.train("digits", **ENDLESS)), set()
    tab.page.on("request", lambda sent: sent.url.endswith("/events") and open_streams.add(sent))
    tab.page.on("requestfailed", open_streams.discard)

    def hide(hidden):
        tab.page.evaluate(f"""Object.defineProperty(document, "hidden", {{
            value: {json.dumps(hidden)}, configurable: true}});
            document.dispatchEvent(new Event("visibilitychange"))""")

    def streams_become(count):
        tab.until(lambda: len(open_streams) == count)

    tab.open(f"jobs/{job.id}")
    streams_become(1)
    hide(True)
    streams_become(0)
    missed = len(job.refresh().history)
    until(lambda: len(job.refresh().history) > missed + 1)
    job.pause()
    hide(False)
    until(lambda: points(tab) == [len(job.refresh().history)])
    tab.press("Datasets")
    streams_become(0)


def test_a_refusal_shows_beside_its_field_and_a_copy_repeats_the_job(tab, client):
    first = client.train("digits", **QUICK, optimizer={"name": "sgd"})
    first.wait()
    tab.open(f"jobs/{first.id}")
    tab.press("Run again")
    tab.fill(epochs="0,5")
    tab.press("Start training")
    expect(tab.field("Epochs")).to_be_focused()
    expect(tab.field("Epochs")).to_have_accessible_description(re.compile("valid integer"))
    tab.fill(epochs=QUICK["epochs"])
    tab.press("Start training")
    tab.has_status("succeeded")
    assert client.job(tab.shown_id).wait().weights_sha256 == first.wait().weights_sha256
    tab.open("jobs/missing")
    expect(tab.text("There is no job 'missing'.")).to_be_visible()
    assert tab.refusals() == {404, 422}


def test_jobs_side_by_side_show_what_differs(tab, client):
    for epochs in (2, 4):
        client.train("digits", **QUICK | {"epochs": epochs}, seed=1, name=f"{epochs} epochs").wait()
    tab.open()
    for name in ("2 epochs", "4 epochs"):
        tab.field(f"Compare {name}").check()
    tab.press("Compare 2 jobs")
    until(lambda: points(tab) == [2, 4])
    expect(tab.page.locator("tr[data-key=epochs] td")).to_have_text(["epochs", "2", "4"])
    expect(tab.page.locator("tr[data-key=seed]")).to_have_count(0)
    tab.press("4 epochs")
    tab.press("Compare with GPU")
    expect(tab.text("An epoch on the CPU")).to_be_visible()
    expect(tab.page.locator(".notice")).to_contain_text("No GPU worker")


def test_a_deleted_job_is_no_longer_picked_to_compare(tab, client):
    jobs = [client.train("digits", type="gpu", name=name).cancel() for name in "abcd"]
    tray = tab.page.locator(".tray")
    tab.open()
    for name in "abcd":
        tab.field(f"Compare {name}").check()
    tab.press("a")
    tab.press("Delete")
    tab.press("Delete", within="dialog")
    expect(tray).to_contain_text("Compare 3 jobs")
    jobs[1].delete()
    expect(tray).to_contain_text("Compare 2 jobs")
    tab.press("Failed")
    expect(tab.text("There are no failed jobs.")).to_be_visible()
    expect(tray).to_contain_text("Compare 2 jobs")
    assert tab.refusals() == {404}


def test_both_devices_get_the_lighter_defaults(tab, client):
    tab.open("jobs/new?dataset=mnist&type=both")
    tab.press("Start training")
    expect(tab.text("An epoch on the CPU")).to_be_visible()
    gpu, cpu = client.jobs()
    assert gpu.spec == cpu.spec | {"type": "gpu", "model": "paper"}


def test_a_sweep_is_started_charted_downloaded_and_deleted(tab, http):
    tab.open("sweeps/new?dataset=digits&epochs=1")
    tab.field("Model").select_option(label="Your own blocks…")
    tab.fill(blocks=json.dumps(QUICK["model"]), values="0.00001, 0.03", seeds=3)
    expect(tab.text("2 settings × 3 seeds = 6 runs")).to_be_visible()  # noqa: RUF001
    tab.press("Vary another field")
    tab.field("Field").last.select_option("model.0.units")
    tab.field("Values").last.fill("24")
    tab.press("Start the sweep")
    tab.has_status("succeeded")
    sweep = http.get(f"/sweeps/{tab.shown_id}").json()
    assert sweep["rows"][1]["values"] == {"optimizer.learning_rate": 0.03, "model.0.units": 24}
    expect(tab.text(sweep["verdict"]["message"])).to_be_visible()
    means = [f"{row['accuracy']:.2%}" for row in sweep["rows"]]
    expect(tab.field("Settings").locator("strong")).to_have_text(means)
    worse, better = (each.bounding_box() for each in tab.page.locator(".whisker").all())
    assert worse["x"] + worse["width"] < better["x"]
    assert len(list(csv.DictReader(io.StringIO(tab.download("↓ CSV").decode("utf-8-sig"))))) == 6
    tab.press("3 / 3")
    expect(tab.field("Jobs").locator("tbody tr")).to_have_count(3)
    tab.press("Delete")
    tab.press("Delete", within="dialog")
    expect(tab.text("No sweeps yet")).to_be_visible()


def test_a_slow_deletion_leaves_the_user_on_the_page_they_went_to(tab, client):
    job, held = client.train("digits", **QUICK), []
    job.wait()
    tab.open(f"jobs/{job.id}")
    tab.page.wait_for_selector(".gallery")
    tab.page.route(f"**/jobs/{job.id}", lambda route: held.append(route))
    tab.press("Delete")
    tab.press("Delete", within="dialog")
    tab.until(lambda: held)
    button = tab.page.locator(".heading .danger").element_handle()
    tab.press("Datasets")
    held[0].continue_()
    until(lambda: button.get_attribute("aria-busy") is None)
    assert tab.page.evaluate("location.hash") == "#/datasets"


def test_names_stay_text_and_no_page_is_wider_than_a_phone(tab, server):
    name = MARKUP + "w" * 150
    files = {each.replace("red/", f"{name}/"): content for each, content in photos().items()}
    files[f"blue/{MARKUP}.png"] = b""
    upload = server.uploaded(files, name=name)
    untrained = QUICK | {"optimizer": {"learning_rate": 1e-9}, "seed": 1, "name": name}
    job, other = (server.client.train(upload["id"], **untrained) for _ in range(2))
    other.wait()
    tab.page.set_viewport_size({"width": 340, "height": 700})
    for route, last_to_come in {
        "jobs": "td",
        f"jobs/{job.id}": ".gallery img",
        f"jobs/compare?job={job.id}&job={other.id}": "polyline",
        f"jobs/new?like={job.id}": "details[open]",
        "datasets": "td",
        f"datasets/{upload['id']}": ".strip img",
        "sweeps/new": ".axis",
    }.items():
        tab.open(route)
        tab.page.wait_for_selector(last_to_come)
        assert MARKUP in tab.page.locator("main").text_content()
        assert tab.page.locator("img[src=x]").count() == 0
        assert tab.page.evaluate("document.documentElement.scrollWidth") == 340, route


def test_signing_in_an_outage_and_a_revoked_token(tab, server):
    url = server.family()[0].environ().get("CONVFORGE_DATABASE_URL")
    tokens = Tokens(
        open_postgres(url) if url else open_sqlite(server.data_dir / "convforge.sqlite")
    )
    secret, asked = tokens.create("ada", Caller("ada", admin=False)), []
    tab.page.set_extra_http_headers({"Via": "1.1 proxy"})  # so that a token is needed
    tab.page.on("request", lambda sent: asked.append(sent.url))
    tab.open("datasets/digits")
    tab.fill(token="cf_wrong")
    tab.press("Sign in")
    expect(tab.text("not one of this server's")).to_be_visible()
    tab.fill(token=f" {secret} ")
    tab.press("Sign in")
    expect(tab.page.locator(".strip img")).to_have_count(120)
    tab.press("Train")
    tab.field("Device").select_option("gpu")
    tab.press("Start training")
    tab.has_status("queued")
    with tab.page.expect_response("**/events") as stream:
        tab.page.reload()
    assert stream.value.ok
    assert tab.refusals() == {401}

    tab.press("Jobs")
    expect(tab.field("Jobs")).to_be_visible()
    tab.page.context.set_offline(True)
    expect(tab.text("The server is not answering")).to_be_visible()
    tab.page.context.set_offline(False)
    expect(tab.text("The server is not answering")).to_be_hidden()
    tokens.revoke("ada")
    expect(tab.field("Token")).to_be_focused()
    assert tab.page.evaluate("sessionStorage.length + localStorage.length") == 0
    assert not any(secret in address for address in asked)
    assert all(error.startswith("Failed to load resource") for error in tab.errors)
    tab.errors.clear()
