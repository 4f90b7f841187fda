"""An API with a --config file: keys, walls between tenants, limits, reloading, and what logs and metrics reveal."""

import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from bonsaiq.api.access.config_file import hash_key
from tests.api.harness import BREAK, ENDLESS, Api, scripted_worker
from tests.api.served import user
from tests.support.redis_server import RedisServer, wait_until

TENANTS = """
[tenants.capped]
weight = 3
max_queued = 1
max_slots = 1

[tenants.metered]
tokens_per_minute = 6

[tenants.hurried]
deadline = 0.05

[presets.brief]
max_tokens = 3
temperature = 0.25
enable_thinking = false
regex = "[a-z]+"

[aliases]
"claude-*" = "brief"
stale = "gone"
"""
FLAGS = {"webui": "front_end = true", "operator": "admin = true"}


def entry(name):
    return f'[[keys]]\nsha256 = "{hash_key(f"secret-{name}")}"\ntenant = "{name}"\n{FLAGS.get(name, "")}\n'


def key(name):
    return {"Authorization": f"Bearer secret-{name}"}


CONFIG = TENANTS + "".join(map(entry, ["ann", "bob", "capped", "metered", "hurried", *FLAGS]))


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "bonsaiq.toml"
    path.write_text(CONFIG)
    return path


@pytest.fixture(scope="module")
def worker():
    with RedisServer() as redis, scripted_worker(redis.url) as running:
        running.redis_url = redis.url
        yield running


@pytest.fixture(scope="module")
def api(config_file, worker):
    with Api(worker.redis_url, "--config", config_file) as running:
        yield running


def scrape(api):
    text = api.http.get("/metrics", headers=key("operator")).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


def test_only_the_probes_need_no_key(api):
    posts = ["/v1/jobs", "/v1/chat/completions", "/v1/completions", "/completion", "/tokenize", "/detokenize"]
    posts += ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/apply-template"]
    gets = ["/v1/jobs", "/v1/jobs/1", "/v1/jobs/1/events", "/v1/models", "/v1/models/a", "/v1/status", "/metrics"]
    gets += ["/props", "/slots", "/v1/usage", "/v1/admin/jobs", "/v1/admin/keys"]
    gets += ["/v1/files", "/v1/files/1", "/v1/files/1/content", "/v1/batches", "/v1/batches/1"]
    posts += ["/v1/files", "/v1/batches", "/v1/batches/1/cancel"]
    deletes = ["/v1/jobs/1", "/v1/files/1", "/v1/admin/jobs/1", "/v1/admin/tenants/ann/jobs"]
    for method, paths in (("POST", posts), ("GET", gets), ("DELETE", deletes)):
        for path in paths:
            for headers in ({}, key("nobody")):
                response = api.http.request(method, path, headers=headers)
                assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")
    for path in ("/health", "/v1/health", "/readyz", "/livez"):
        assert api.http.get(path).json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("owner", "strangers"),
    [
        (key("ann"), [key("bob") | {"X-Tenant": "ann"}, key("operator")]),
        (key("webui") | {"X-OpenWebUI-User-Id": "1"}, [key("webui"), key("webui") | {"X-OpenWebUI-User-Id": "2"}]),
    ],
)
def test_tenants_are_walls(api, owner, strangers):
    job_id = api.whole("/v1/jobs", headers=owner, prompt=ENDLESS)["id"]
    for stranger in strangers:
        for method, suffix in (("GET", ""), ("DELETE", ""), ("GET", "/events")):
            assert api.http.request(method, f"/v1/jobs/{job_id}{suffix}", headers=stranger).status_code == 404
        assert job_id not in [job["id"] for job in api.jobs(stranger)]
    api.await_status(job_id, "running", owner)
    assert api.http.delete(f"/v1/jobs/{job_id}", headers=owner).json()["status"] == "canceled"


def test_the_user_field_picks_a_tenant_beneath_a_front_end(api):
    job_id = api.whole("/v1/jobs", headers=key("webui"), prompt="Hi", user="ann@example.org")["id"]
    assert api.http.get(f"/v1/jobs/{job_id}", headers=key("webui")).status_code == 404
    assert api.http.get(f"/v1/jobs/{job_id}?user=ann@example.org", headers=key("webui")).status_code == 200


def test_slot_and_queue_caps(api):
    headers = key("capped")
    running = api.whole("/v1/jobs", headers=headers, prompt=ENDLESS)["id"]
    api.await_status(running, "running", headers)
    waiting = api.whole("/v1/jobs", headers=headers, prompt="Hi")["id"]
    refused = api.post("/v1/completions", headers, prompt="Hi", stream=True)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")

    api.whole("/v1/completions", headers=key("bob"), prompt="Hi")  # in the slot that `capped` may not take
    [own] = api.http.get("/v1/status", headers=headers).json()["tenants"]
    assert (own["name"], own["weight"], own["running"], own["queued"]) == ("capped", 3, 1, 1)
    assert {"bob", "capped"} <= {
        t["name"] for t in api.http.get("/v1/status", headers=key("operator")).json()["tenants"]
    }
    metrics = scrape(api)
    assert (
        metrics["bonsaiq_num_requests_waiting", "sapling"] == metrics["bonsaiq_tenant_requests_waiting", "capped"] == 1
    )

    api.http.delete(f"/v1/jobs/{running}", headers=headers)
    api.await_status(waiting, "finished", headers)


def test_a_token_rate(api):
    # It ends in the step that runs up the debt. A job with more to do would pause.
    api.whole("/v1/completions", headers=key("metered"), prompt=[5] * 17, max_tokens=0)
    refused = api.post("/v1/completions", key("metered"), prompt="Hi")
    assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
    assert 30 < int(refused.headers["retry-after"]) <= 110  # 11 tokens over, at 6 a minute


def test_a_request_cannot_outlast_its_tenants_deadline(api):
    assert api.post("/v1/completions", key("hurried"), prompt=ENDLESS, deadline=1000).status_code == 504


def test_a_preset_is_a_model_with_defaults(api, worker):
    headers = key("ann")
    assert [model["id"] for model in api.http.get("/v1/models", headers=headers).json()["data"]] == ["sapling", "brief"]

    def settings(path, **body):
        reply = api.whole(path, headers=headers, messages=user("Hi"), input="Hi", **body)
        _, job = worker.stepper.started[-1]
        kind = job.constraint and job.constraint.kind
        return reply["model"], min(job.max_tokens, 99), job.sampling.temperature, bool(job.reasoning), kind

    chat = "/v1/chat/completions"
    assert settings(chat, model="sapling", temperature=1) == ("sapling", 99, 1, True, None)
    assert settings(chat, model="brief", temperature=None) == ("brief", 3, 0.25, False, "lark")
    assert settings(chat, model="brief", n_predict=5, grammar='root ::= "a"') == ("brief", 5, 0.25, False, "gbnf")
    own = {"max_output_tokens": 4, "reasoning": {"effort": "low"}}
    assert settings("/v1/responses", model="brief", **own) == ("brief", 4, 0.25, True, "lark")


def test_metrics(api):
    assert api.http.get("/metrics", headers=key("ann")).status_code == 403
    before = scrape(api)
    usage = api.whole("/v1/completions", headers=key("webui"), prompt="Hi", user="carol")["usage"]
    api.http.get("/no/such/path")
    after = scrape(api)

    def rise(*series):
        return after[series] - before.get(series, 0)

    assert rise("bonsaiq_prompt_tokens_total", "sapling") == usage["prompt_tokens"]
    assert rise("bonsaiq_generation_tokens_total", "sapling") == usage["completion_tokens"]
    assert rise("bonsaiq_jobs_total", "sapling", "finished") == 1
    assert rise("bonsaiq_time_to_first_token_seconds_count", "sapling") == 1
    assert rise("bonsaiq_inter_token_latency_seconds_count", "sapling") == usage["completion_tokens"] - 1
    assert rise("bonsaiq_e2e_request_latency_seconds_count", "sapling") == 1
    assert rise("bonsaiq_http_responses_total", "/v1/completions", "200") == 1
    assert rise("bonsaiq_http_responses_total", "unknown", "404") == 1
    assert after["bonsaiq_slots", "sapling"] == 2
    assert after["bonsaiq_tenant_share", "webui"] > 0
    assert not [series for series in after if series[-1].startswith("webui.")]


def test_a_changed_file_holds_from_the_next_request_unless_it_is_bad(api, config_file):
    def save(text):
        config_file.write_text(text)
        return [api.http.get("/v1/jobs", headers=key(name)).status_code for name in ("ann", "new")]

    assert save(entry("new") + "wieght = 1") == [200, 401]
    assert api.log.count("The old configuration stays in force") == api.log.count("keys[0].wieght") == 1
    assert save(entry("new")) == [401, 200]
    assert save(CONFIG) == [200, 401]

    reloads = api.log.count("Reloaded")
    api.process.send_signal(signal.SIGHUP)
    wait_until(lambda: api.log.count("Reloaded") > reloads, "SIGHUP to reload the file")


def test_names_of_presets_are_exact_or_aliased(api):
    def ask(name):
        return api.post("/v1/completions", key("ann"), prompt="Hi", model=name)

    assert (ask("breif").status_code, ask("breif").json()["error"]["message"][-14:]) == (404, "sapling, brief")
    reply = ask("claude-sonnet-4-5").json()
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("brief", 3)
    wait_until(lambda: "the alias 'stale' leads to 'gone'" in api.log)


def test_no_prompt_reply_or_key_is_logged(api, caplog):
    caplog.set_level("INFO", "bonsaiq")
    caplog.set_level("INFO", "rq")
    for body in (
        {"messages": user("confidential")},
        {"messages": user(f"confidential {BREAK}"), "enable_thinking": False},
        {"messages": user("confidential"), "temperature": "confidential"},
        {"messages": user("confidential"), "grammar": "confidential"},
    ):
        api.post("/v1/chat/completions?key=secret-ann", key("ann"), **body)
        api.post("/v1/chat/completions", key("unknown"), **body)
    logs = api.log + "".join(record.getMessage() for record in caplog.records if record.name != "httpx")
    assert "Listening" in logs
    assert not [word for word in ("confidential", "secret", "Hello") if word in logs]
