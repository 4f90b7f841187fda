"""The /v1/jobs routes, and what becomes of a job when its client leaves."""

import json
import socket
from contextlib import contextmanager

import pytest

from tests.api.harness import ANSWER, BREAK, ENDLESS, RAW_REPLY, named_events
from tests.api.served import IM_END, served, user
from tests.support.redis_server import wait_until


def events_of(api, job_id, headers=None):
    return list(named_events(api.http.get(f"/v1/jobs/{job_id}/events", headers=headers).iter_lines()))


@contextmanager
def open_request(api, tenant, **body):
    """A client that sends its request, reads nothing, and leaves at the end of the block."""
    content = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nX-Tenant: {tenant}\r\nContent-Length: {len(content)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", api.port)) as connection:
        connection.sendall(head.encode() + content)
        yield


def statuses(api, tenant):
    return sorted(job["status"] for job in api.jobs({"X-Tenant": tenant}))


def test_a_job_from_start_to_end(api, worker):
    response = api.post("/v1/jobs", messages=user("Hi"), logprobs=True)
    job_id = response.json()["id"]
    assert (response.status_code, response.json()) == (202, {"id": job_id, "status": "queued"})
    assert response.headers["location"] == f"/v1/jobs/{job_id}"

    progress, *tokens, done = events_of(api, job_id)
    job = api.http.get(f"/v1/jobs/{job_id}").json()
    assert (progress[1], {name for _, name, _ in tokens}, done[1]) == ("progress", {"token"}, "done")
    assert "".join(data["text"] for *_, data in tokens) == job["text"] == RAW_REPLY
    assert job["tokens"] == [*served().tokenizer.encode(RAW_REPLY, parse_special=True), IM_END]
    assert [entry["logprob"] for entry in job["logprobs"]] == [-0.5] * len(tokens)
    assert (job["status"], job["finish_reason"], job["error"], job["worker"]) == ("finished", "stop", None, worker.name)
    assert job["usage"] == done[2]["usage"]


def test_a_stream_resumes_after_any_event(api):
    job_id = api.whole("/v1/jobs", prompt="Hi")["id"]
    events = events_of(api, job_id)
    for index, (event_id, *_) in enumerate(events):
        assert events_of(api, job_id, {"Last-Event-ID": event_id}) == events[index + 1 :]
    response = api.http.get(f"/v1/jobs/{job_id}/events", headers={"Last-Event-ID": "+"})
    assert (response.status_code, response.json()["error"]["message"][:14]) == (400, "Last-Event-ID:")


def test_a_failed_job(api):
    job_id = api.whole("/v1/jobs", prompt=BREAK)["id"]
    _, name, data = events_of(api, job_id)[-1]
    assert (name, data["error"]["message"]) == ("error", "the grammar allows no token")
    assert api.await_status(job_id, "failed")["error"] == data["error"]


def test_a_job_outlives_its_reader_until_it_is_cancelled(api, worker):
    job_id = api.whole("/v1/jobs", prompt=ENDLESS)["id"]
    with api.http.stream("GET", f"/v1/jobs/{job_id}/events") as response:
        next(named_events(response.iter_lines()))
    count = len(api.await_status(job_id, "running")["tokens"])
    wait_until(lambda: len(api.await_status(job_id, "running")["tokens"]) > count + 5)

    assert api.http.delete(f"/v1/jobs/{job_id}").json()["status"] == "canceled"
    assert events_of(api, job_id)[-1][2]["error"]["type"] == "canceled_error"
    wait_until(lambda: not worker.stepper.jobs, "the slot to be free")


def assert_erased(api, job_id, headers):
    for method, suffix in (("GET", ""), ("DELETE", ""), ("GET", "/events")):
        assert api.http.request(method, f"/v1/jobs/{job_id}{suffix}", headers=headers).status_code == 404
    assert api.jobs(headers) == []


@pytest.mark.parametrize("alternatives", [0, 256], ids=["small", "in pieces"])
def test_deleting_an_ended_job_gives_it_a_last_time_and_erases_it(api, alternatives):
    headers = {"X-Tenant": "forgetful"}
    job_id = api.whole("/v1/jobs", headers=headers, prompt=ENDLESS, max_tokens=40, logprobs=alternatives)["id"]
    job = api.await_status(job_id, "finished", headers)
    entries = [entry for *_, data in events_of(api, job_id, headers) for entry in data.get("logprobs", ())]
    assert (job["logprobs"], [len(entry["top_logprobs"]) for entry in entries]) == (entries, [alternatives] * 40)

    last = api.http.delete(f"/v1/jobs/{job_id}", headers=headers)
    assert (last.json(), "content-length" in last.headers) == (job, not alternatives)
    assert_erased(api, job_id, headers)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/completion"]
)
def test_a_reply_that_is_not_to_be_stored_is_gone_when_it_has_come(api, path, stream):
    headers = {"X-Tenant": "private"}
    body = {"input": "Hi"} if path == "/v1/responses" else {"messages": user("Hi"), "prompt": "Hi"}
    response = api.post(path, headers, **body, stream=stream, store=False)
    assert (response.status_code, "!" in response.text, api.jobs(headers)) == (200, True, [])


def test_such_a_reply_is_also_erased_when_it_fails_or_its_client_leaves(api):
    assert api.post("/completion", {"X-Tenant": "private"}, prompt=BREAK, n=2, store=False).status_code == 400
    wait_until(lambda: statuses(api, "private") == [])
    with open_request(api, "private", prompt=ENDLESS, store=False):
        wait_until(lambda: statuses(api, "private") == ["running"])
    wait_until(lambda: statuses(api, "private") == [])


def test_a_job_cannot_promise_not_to_be_stored(api):
    assert api.post("/v1/jobs", prompt="Hi", store=False).json()["error"]["message"].startswith("store: ")


def test_places_in_the_queue_and_deadlines(api):
    headers = {"X-Tenant": "patient"}
    blockers = api.whole("/v1/jobs", headers=headers, prompt=ENDLESS, n=2)["ids"]
    for job_id in blockers:
        api.await_status(job_id, "running", headers)
    waiting = api.whole("/v1/jobs", headers=headers, prompt="Hi", n=2)["ids"]
    assert [api.await_status(job_id, "queued", headers)["queue_position"] for job_id in waiting] == [1, 2]

    late = api.post("/v1/completions", headers, prompt="Hi", deadline=0.05)
    assert (late.status_code, late.json()["error"]["type"]) == (504, "timeout_error")
    for job_id in blockers:
        api.http.delete(f"/v1/jobs/{job_id}", headers=headers)
    assert api.await_status(waiting[1], "finished", headers)["text"] == ANSWER


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_jobs_queued_or_running(api, worker, stream):
    tenant = f"leaver-{stream}"
    with open_request(api, tenant, prompt=ENDLESS, stream=stream):
        wait_until(lambda: statuses(api, tenant) == ["running"])
        with open_request(api, tenant, prompt=ENDLESS, stream=stream, n=2):
            wait_until(lambda: statuses(api, tenant) == ["queued", "running", "running"])
        wait_until(lambda: statuses(api, tenant) == ["canceled", "canceled", "running"])
    wait_until(lambda: statuses(api, tenant) == ["canceled"] * 3 and not worker.stepper.jobs)


def test_idempotency_keys(api):
    headers = {"X-Tenant": "retrier", "Idempotency-Key": "order 1"}
    first = api.whole("/v1/jobs", headers=headers, prompt="Hi", max_tokens=50)
    api.await_status(first["id"], "finished", headers)
    assert api.whole("/v1/jobs", headers=headers, max_tokens=50, prompt="Hi") == first | {"status": "finished"}
    assert api.post("/v1/jobs", headers, prompt="Other").status_code == 422
    assert len(api.jobs(headers)) == 1
    assert api.whole("/v1/jobs", headers=headers | {"X-Tenant": "another"}, prompt="Other")["id"] != first["id"]
    assert api.post("/v1/jobs", {"Idempotency-Key": "k" * 256}, prompt="Hi").status_code == 400


def test_the_list_is_paged_newest_first(api):
    headers = {"X-Tenant": "lister"}
    ids = [api.whole("/v1/jobs", headers=headers, prompt="Hi", max_tokens=1)["id"] for _ in range(5)]
    pages, cursor = [], ""
    while cursor is not None:
        page = api.http.get("/v1/jobs", params={"limit": 2, "cursor": cursor}, headers=headers).json()
        pages.append([job["id"] for job in page["data"]])
        cursor = page["next_cursor"]
    assert pages == [ids[:2:-1], ids[2:0:-1], ids[:1]]
    for query in ("limit=0", "limit=x", "limit=1001", "cursor=x"):
        assert api.http.get(f"/v1/jobs?{query}").status_code == 400


@pytest.mark.parametrize("job_id", ["0" * 24, "*", "%00", "%ff", "a" * 5000], ids=range(5))
def test_unknown_jobs(api, job_id):
    for method, suffix in (("GET", ""), ("DELETE", ""), ("GET", "/events")):
        assert api.http.request(method, f"/v1/jobs/{job_id}{suffix}").status_code == 404
