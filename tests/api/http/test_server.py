"""The API process: starting, losing Redis, several models and replicas, stopping."""

import json
import re
import signal
import socket
import subprocess

import pytest

from bonsaiq.api.config import ApiConfig
from bonsaiq.api.http.errors import api_error
from bonsaiq.api.server import run
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue.connection import connect
from tests.api.harness import ANSWER, ENDLESS, Api, api_command, named_events, scripted_worker
from tests.support.redis_server import RedisServer, wait_until


def probes(api):
    return [api.http.get(path).status_code for path in ("/livez", "/readyz", "/health")]


def test_without_redis_workers_or_a_choice_of_model(redis_server):
    redis_server.stop()
    with Api(redis_server.url) as api:
        assert probes(api) == [200, 503, 503]
        assert faults(api) == ["unreachable"]
        refused = api.post("/v1/completions", prompt="Hi", stream=True)
        assert (refused.status_code, refused.json()["error"]["type"]) == (503, "unavailable_error")
        assert "retry-after" in refused.headers

        redis_server.start()
        wait_until(lambda: probes(api) == [200, 200, 503])
        assert api.post("/v1/jobs", prompt="Hi").status_code == 503

        with scripted_worker(redis_server.url, name="org/one"), scripted_worker(redis_server.url, name="two"):
            assert probes(api) == [200, 200, 200]
            assert [model["id"] for model in api.http.get("/v1/models").json()["data"]] == ["org/one", "two"]
            assert api.http.get("/v1/models/org/one").json()["id"] == "org/one"
            assert api.whole("/v1/completions", prompt="Hi", model="two")["model"] == "two"
            unknown, unnamed = api.post("/completion", prompt="Hi", model="3"), api.post("/completion", prompt="Hi")
            assert (unknown.status_code, unnamed.status_code) == (404, 400)
            assert "org/one, two" in unknown.text

        # A fleet that has scaled to zero still takes jobs.
        assert probes(api) == [200, 200, 503]
        job_id = api.whole("/v1/jobs", prompt="Hi", model="two")["id"]
        assert "worker" in api.await_status(job_id, "queued")["blocked"]
        with scripted_worker(redis_server.url, name="two"):
            assert api.await_status(job_id, "finished")["text"] == ANSWER

            with api.http.stream("POST", "/completion", json={"prompt": ENDLESS, "stream": True}) as response:
                lines = filter(None, response.iter_lines())
                next(lines)
                redis_server.restart()
                assert "Redis no longer holds this job" in list(lines)[-1]
            wait_until(lambda: api.post("/completion", prompt="Hi").is_success, "the fleet to serve again")


def faults(api):
    return re.findall(r'bonsaiq_redis_fault{fault="(\w+)"} 1', api.http.get("/metrics").text)


def test_a_redis_that_answers_but_takes_no_jobs(redis_server):
    troubles = [
        (("CONFIG SET", "maxmemory", 1), ("CONFIG SET", "maxmemory", 0), "out_of_memory", "is full", 200),
        (
            ("ACL SETUSER", "default", "resetchannels"),
            ("ACL SETUSER", "default", "allchannels"),
            "denied",
            "right",
            503,
        ),
    ]
    with scripted_worker(redis_server.url), Api(redis_server.url) as api, connect(redis_server.url) as client:
        for cause, cure, fault, words, readiness in troubles:
            wait_until(lambda: (probes(api), faults(api)) == ([200, 200, 200], []))
            client.execute_command(*cause)
            assert (probes(api), faults(api)) == ([200, readiness, 503], [fault])
            assert words in api.http.get("/health").json()["error"]["message"]
            assert words in api.log
            assert api.post("/v1/jobs", prompt="Hi").status_code in ((503,) if readiness == 200 else (202, 503))
            client.execute_command(*cure)
        assert api.post("/completion", prompt="Hi").is_success


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_jobs_event_stream_finishes_after_sigterm(worker, shared_redis):
    with Api(shared_redis.url, "--drain-timeout", 600) as replica:
        worker.stepper.gate.clear()
        try:
            job_id = replica.whole("/v1/jobs", prompt="Hi")["id"]
            with replica.http.stream("GET", f"/v1/jobs/{job_id}/events") as following:
                replica.process.send_signal(signal.SIGTERM)
                wait_until(lambda: not is_listening(replica.port))
                worker.stepper.gate.set()
                events = list(named_events(following.iter_lines()))
        finally:
            worker.stepper.gate.set()
        assert ("".join(data.get("text", "") for *_, data in events), events[-1][1]) == (ANSWER, "done")
        assert replica.process.wait(60) == 0


def test_stopping_a_replica(api, worker, shared_redis):
    """Streams go on until a second signal. Then a reply ends with an error, and a job's reader goes elsewhere."""
    headers = {"X-Tenant": "drained"}
    with Api(shared_redis.url, "--drain-timeout", 600, "--suffix-reuse") as replica:
        for server, fields in [(api, {}), (replica, {"suffix_reuse": None}), (replica, {"suffix_reuse": False})]:
            server.whole("/completion", prompt="Hi", cache_prompt=server is replica, **fields)
        settings = [(job.cache_prompt, job.suffix_reuse) for _, job in worker.stepper.started[-3:]]
        assert settings == [(False, False), (True, True), (True, False)]

        job_id = replica.whole("/v1/jobs", headers=headers, prompt=ENDLESS)["id"]
        body = {"prompt": ENDLESS, "stream": True}
        with (
            replica.http.stream("GET", f"/v1/jobs/{job_id}/events", headers=headers) as following,
            replica.http.stream("POST", "/completion", json=body, headers=headers) as waiting,
        ):
            events, frames = named_events(following.iter_lines()), filter(None, waiting.iter_lines())
            seen = [next(events), next(events)]
            replica.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(replica.port))
            count = api.jobs(headers)[0]["usage"]["completion_tokens"]
            assert all('"stop":false' in next(frames) for _ in range(count + 20))
            seen += [next(events) for _ in range(count + 20)]
            replica.process.send_signal(signal.SIGTERM)
            assert "shutting down" in json.loads(list(frames)[-1].removeprefix("data: "))["error"]["message"]
            seen += events
        assert replica.process.wait(60) == 0

    assert [job["status"] for job in api.jobs(headers)] == ["canceled", "running"]
    job = api.http.delete(f"/v1/jobs/{job_id}", headers=headers).json()
    rest = api.http.get(f"/v1/jobs/{job_id}/events", headers=headers | {"Last-Event-ID": seen[-1][0]})
    seen += named_events(rest.iter_lines())
    assert [token for _, name, data in seen if name == "token" for token in data["tokens"]] == job["tokens"]


def test_a_wrong_redis_password_is_one_line():
    with RedisServer(options=["--requirepass", "right"]) as redis:
        result = subprocess.run(api_command(f"{redis.url}?password=wrong-one"), capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("bonsaiq: cannot use Redis")
    assert "wrong-one" not in result.stderr
    assert "Traceback" not in result.stderr


def settings(host="127.0.0.1", port=0, config=None, no_auth=False):
    return ApiConfig(redis_url="unix:///nonexistent", host=host, port=port, config=config, no_auth=no_auth)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_without_keys_it_refuses_to_listen_beyond_loopback(host, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(0, "it got as far as binding")

    monkeypatch.setattr(socket, "create_server", refuse)
    config = tmp_path / "bonsaiq.toml"
    config.write_text("[tenants.ann]")
    with pytest.raises(BonsaiqError, match="--no-auth"):
        run(settings(host, config=config))
    config.write_text(f'[[keys]]\ntenant = "ann"\nsha256 = "{"0" * 64}"')
    for allowed in (settings(host, no_auth=True), settings(host, config=config)):
        with pytest.raises(BonsaiqError, match="as far as binding"):
            run(allowed)


def test_a_port_in_use(api):
    with pytest.raises(BonsaiqError, match=f"^cannot listen on 127.0.0.1 port {api.port}: Address already in use$"):
        run(settings(port=api.port))


def test_an_unexpected_error_reveals_its_place_and_not_its_text(caplog):
    prompt = "confidential"
    try:
        int(prompt)
    except ValueError as error:
        answer = api_error(error)
    assert answer.status == 500
    assert "int(prompt)" in caplog.text
    assert prompt not in caplog.text + str(answer.fields)
