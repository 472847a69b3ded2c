"""Schemathesis sends requests made from the server's own OpenAPI document, valid and not."""

import os
import sys

import pytest

from tests.live_server import problem, run

EXAMPLES = os.environ.get("CONVFORGE_TEST_EXAMPLES", "3")  # for each operation


@pytest.mark.parametrize(
    ("path", "options", "status"),
    [
        ("/jobs/a%00/cancel", {}, 400),
        ("/jobs?after=%00", {}, 400),
        ("/jobs", {"json": {"dataset": "a\0"}}, 422),
        ("/jobs", {"json": {"dataset": "digits", "parent": "\0"}}, 422),
        ("/datasets", {"files": {"files": ("a.png", b"a")}, "data": {"name": "a\0"}}, 422),
    ],
)
def test_a_nul_is_refused_alike_on_either_database(site, path, options, status):
    assert "NUL" in problem(site.admin.http.post(path, **options), status)["detail"]


def test_no_request_gives_a_500_or_an_answer_outside_the_schema(site, tmp_path, monkeypatch):
    owner = site.owner
    site.stop_worker()  # or it would train whatever is made up
    monkeypatch.chdir(tmp_path)
    # Known ids lead past the 404s. A stream is asked only of a job that has ended.
    (tmp_path / "schemathesis.toml").write_text(f"""
        [checks.not_a_server_error]
        expected-statuses = ["2xx", "3xx", "4xx", "503"]
        [[operations]]
        include-path-regex = "/(events|report|model|predict|arrays|samples|mistakes)$"
        parameters = {{ job_id = "{owner.job.id}", dataset_id = "{owner.dataset}" }}
        [[operations]]
        include-method = "DELETE"
        parameters = {{ job_id = "none", dataset_id = "none" }}
    """)
    conformance = ("status_code", "content_type", "response_headers", "response_schema")
    checks = ",".join(["not_a_server_error", *(f"{each}_conformance" for each in conformance)])
    done = run(
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{site.url}/openapi.json"),
        *(f"--checks={checks}", "--phases=examples,fuzzing", f"--max-examples={EXAMPLES}"),
        *("--seed=1", "--max-redirects=0", f"--header=Authorization: Bearer {site.admin.token}"),
        no_proxy="127.0.0.1",
    )
    assert done.returncode == 0, done.stdout + done.stderr
