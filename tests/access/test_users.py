"""What each user may see and do."""

import re

import pytest

from convforge_client import ApiError
from tests.live_server import CLI, ENDLESS, QUICK, problem, run, under_way
from tests.photos import parts, photos


def routes(site):
    """Every method and path that the server says it has."""
    paths = site.anonymous.get("/openapi.json").json()["paths"]
    return [(method.upper(), path) for path, methods in paths.items() for method in methods]


def ask(http, method, path, job_id, dataset_id, sweep_id, **options):
    files = parts(photos(1)) if path.endswith("predict") else None
    path = path.format(job_id=job_id, dataset_id=dataset_id, sweep_id=sweep_id)
    return http.request(method, path, files=files, **options)


@pytest.mark.parametrize(
    ("authorization", "code"),
    [("", "token_required"), ("Basic YTpi", "token_required"), ("Bearer cf_0", "invalid_token")],
)
def test_every_route_but_the_health_check_needs_a_token(site, authorization, code):
    ids = site.owner.ids
    for method, path in routes(site):
        answer = ask(site.anonymous, method, path, *ids, headers={"Authorization": authorization})
        if path == "/health":
            assert answer.status_code == 200
        else:
            assert problem(answer, 401)["code"] == code
            assert answer.headers["www-authenticate"] == "Bearer"


def test_no_route_shows_or_changes_what_is_another_users(site):
    owner, other = site.owner, site.user()
    ids, before = owner.ids, owner.job.refresh().json
    for method, path in routes(site):
        answer = ask(other.http, method, path, *ids)
        if "{" in path:  # just as if there were no such thing
            absent = ask(other.http, method, path, "none", "none", "none")
            assert answer.status_code == (403 if path.endswith("share") else 404)
            assert re.sub("|".join(ids), "none", answer.text) == absent.text
        else:
            assert not any(word in answer.text for word in (*ids, f'"{owner.name}"', "pets"))
    assert other.http.get("/jobs", params={"owner": owner.name}).json()["data"] == []
    assert list(other.client.jobs(sweep=owner.sweep.id)) == []
    assert owner.job.refresh().json == before
    assert not owner.client.dataset("pets").shared


def test_the_owner_and_an_admin_may_read_everything_of_the_owners(site):
    owner = site.owner
    for user in (owner, site.admin):
        for method, path in routes(site):
            if "{" in path and (method == "GET" or path.endswith("predict")):
                assert ask(user.http, method, path, *owner.ids).status_code == 200
        assert owner.job.id in [job.id for job in user.client.jobs()]
        assert owner.dataset in [dataset.id for dataset in user.client.datasets()]
    theirs = site.admin.http.get("/jobs", params={"owner": owner.name}).json()["data"]
    assert {job["owner"] for job in theirs} == {owner.name}


def test_a_job_cannot_name_another_users_upload_or_model(site):
    owner, other = site.owner, site.user()
    for body, code in (
        ({"dataset": owner.dataset}, "unknown_dataset"),
        ({"dataset": "pets"}, "unknown_dataset"),
        ({"dataset": "digits", "parent": owner.job.id}, "unknown_parent"),
    ):
        assert problem(other.http.post("/jobs", json=body), 422)["code"] == code
        assert problem(other.http.post("/sweeps", json={"job": body}), 422)["code"] == code
    assert problem(site.admin.http.delete("/datasets/pets"), 404)  # an admin must give its id


def test_keys_and_places_in_line_are_each_users_own(site):
    users = site.user(), site.user()
    first, second = (user.client.train("digits", type="gpu", idempotency_key="k") for user in users)
    assert first.id != second.id
    assert second.progress.jobs_ahead == 0


def test_a_worker_shows_only_ones_own_jobs(site):
    user = site.user()
    job = under_way(user.client.train("digits", **ENDLESS))
    seen = [each.client.workers()[0].jobs for each in (user, site.admin, site.user())]
    assert seen == [[job.id], [job.id], []]


def test_one_users_delete_leaves_anothers_identical_upload(site):
    first, second = site.user(), site.user()
    ids = [user.upload(seed=1) for user in (first, second)]
    assert ids[0] != ids[1]
    arrays = second.http.get("/datasets/pets/arrays").content
    first.client.delete_dataset("pets")
    assert second.http.get("/datasets/pets/arrays").content == arrays
    assert second.client.train("pets", **QUICK).wait()


def test_a_shared_dataset_is_everyones_to_use_and_its_owners_to_delete(site):
    owner, other = site.user(), site.user()
    dataset = owner.upload("commons")
    assert problem(owner.http.post("/datasets/commons/share"), 403)["code"] == "admin_required"
    shared = run(*CLI, "share", dataset, CONVFORGE_URL=site.url, CONVFORGE_TOKEN=site.admin.token)
    assert "is shared" in shared.stdout

    assert other.client.dataset("commons") in other.client.datasets()
    assert other.http.get("/datasets/commons/arrays").status_code == 200
    waiting = other.client.train("commons", type="gpu")
    assert problem(other.http.delete("/datasets/commons"), 403)["code"] == "not_owner"
    assert waiting.id not in problem(owner.http.delete("/datasets/commons"), 409)["detail"]
    own = other.upload("commons")
    assert other.client.dataset("commons").id == own

    site.admin.client.share_dataset(dataset, shared=False)
    with pytest.raises(ApiError, match="no dataset"):
        other.client.dataset(dataset)


def test_a_revoked_token_is_refused_at_once_and_its_stream_ends(site):
    user = site.user()
    job = under_way(user.client.train("digits", **ENDLESS))
    events = job.events()
    next(events)
    site.tokens.revoke(user.name)
    assert problem(user.http.get("/me"), 401)["code"] == "invalid_token"
    with pytest.raises(ApiError, match="revoked"):
        list(events)
    assert site.admin.client.job(job.id).status == "running"
