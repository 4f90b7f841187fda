"""A team's service: the ledger, what an admin may do, tenants' models and presets' system prompts."""

import csv
import json
from datetime import UTC, date, datetime, timedelta

import msgpack
import pytest
from typer.testing import CliRunner

from bonsaiq.api.access.config_file import hash_key
from bonsaiq.cli.commands import jobs, key, usage
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue.keys import OWN_PREFIX
from tests.api.harness import ENDLESS, Api, scripted_worker
from tests.api.served import served, user
from tests.support.redis_server import RedisServer, wait_until

ANN, DEAR = "ann.o'neil+ai@example.org", "=dear model"
RULE = "Answer in French."
TENANTS = {"ann": ANN, "ann2": ANN, "short": "ann"} | {name: name for name in ("bob", "old", "intern", "root", "web")}
FLAGS = {"root": "admin = true", "web": "front_end = true"}
CONFIG = f"""
tenants.intern.models = ["sap*"]
presets.french = {{ model = "sapling", system = "{RULE}" }}
presets.best = {{ model = "{DEAR}" }}
aliases."gpt-*" = "{DEAR}"
""" + "".join(
    f'[[keys]]\nsha256 = "{hash_key(name)}"\ntenant = "{tenant}"\n{FLAGS.get(name, "")}\n'
    for name, tenant in TENANTS.items()
)
LONG = {"model": "sapling", "prompt": f"{ENDLESS} secret", "max_tokens": 1001}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    config = tmp_path_factory.mktemp("team") / "team.toml"
    config.write_text(CONFIG)
    with (
        RedisServer() as redis,
        scripted_worker(redis.url) as worker,
        scripted_worker(redis.url, name=DEAR),
        Api(redis.url, "--config", config) as api,
    ):
        api.redis, api.worker = redis.client, worker
        yield api


def sent(name, user_id=None):
    return {"X-Api-Key": name} | ({"X-OpenWebUI-User-Id": user_id} if user_id else {})


def used(api, headers, **query):
    response = api.http.get("/v1/usage", params=query, headers=headers)
    assert response.is_success, response.text
    return response.json()["data"]


def complete(api, headers, model="sapling", **fields):
    return api.whole("/v1/completions", headers=headers, **{"model": model, "prompt": "Hi"} | fields)["usage"]


def command(api, module, name, *words):
    arguments = [*words, "--url", api.url, "--api-key", name]
    return CliRunner().invoke(module.app, arguments, catch_exceptions=False).stdout


def test_the_ledger_is_the_sum_of_the_replies_by_key_and_model(api):
    expected = []
    for name, model in (("ann", "sapling"), ("ann", DEAR), ("ann2", "sapling")):
        replies = [complete(api, sent(name), model), complete(api, sent(name), model, prompt=["One", "Two"], n=3)]
        sums = {count: sum(reply[count] for reply in replies) for count in ("prompt_tokens", "completion_tokens")}
        expected.append({"key": hash_key(name)[:12], "model": model, "requests": 2, "cached_tokens": 0, **sums})
    expected.sort(key=lambda row: (row["key"], row["model"]))
    assert used(api, sent("ann"), by="key,model") == expected
    assert used(api, sent("root"), by="key,model", tenant=ANN) == expected
    assert {row["tenant"] for row in used(api, sent("ann2"))} == {ANN}
    assert f"of {ANN} is queued" in api.log

    header, *rows = csv.reader(command(api, usage, "ann", "--csv", "--by", "model").splitlines())
    assert [header[:2], *(row[:2] for row in rows)] == [["model", "requests"], [f"'{DEAR}", "2"], ["sapling", "4"]]
    assert any(ANN in row and "█" in row for row in command(api, usage, "root").splitlines())

    # Its name begins as the other's does, up to a dot.
    assert used(api, sent("short")) == []
    for stranger in ("short", "bob"):
        assert api.http.get("/v1/usage", params={"tenant": ANN}, headers=sent(stranger)).status_code == 404


def test_a_front_end_sees_its_users_and_each_user_itself(api):
    for user_id in ("1", "2"):
        complete(api, sent("web", user_id))
    everyone = [row["tenant"] for row in used(api, sent("web"), by="tenant")]
    own = [row["tenant"] for user_id in ("1", "2") for row in used(api, sent("web", user_id), by="tenant")]
    assert sorted(own) == everyone and len(own) == 2
    for tenant in ("web", own[1]):
        assert api.http.get(f"/v1/usage?tenant={tenant}", headers=sent("web", "1")).status_code == 404


def test_days_are_picked_by_date_or_span_and_kept_for_400(api):
    complete(api, sent("old"))
    today = date.fromisoformat(used(api, sent("old"))[0]["day"])
    assert 399 < api.redis.ttl(f"{OWN_PREFIX}usage:{today}") / 86400 <= 401
    for back in (6, 7, 400):
        api.redis.hset(f"{OWN_PREFIX}usage:{today - timedelta(back)}", "old  m", msgpack.packb([back, 0, 0, 0]))
    for since, requests in (("1w", [6, 1]), ("8d", [7, 6, 1]), ("2000-01-01", [400, 7, 6, 1])):
        assert [row["requests"] for row in used(api, sent("old"), since=since, until=str(today))] == requests
    assert used(api, sent("old"), until=str(today - timedelta(1)), by="tenant")[0]["requests"] == 13


def test_made_up_users_cannot_grow_a_day_without_bound(api):
    complete(api, sent("web", "1"))
    day = f"{OWN_PREFIX}usage:{used(api, sent('web', '1'))[-1]['day']}"
    filler = {f"filler{number}  m": msgpack.packb([1, 0, 0, 0]) for number in range(2000)}
    api.redis.hset(day, mapping=filler)
    for user_id in ("3", "4"):
        complete(api, sent("web", user_id))
    api.redis.hdel(day, *filler)
    assert used(api, sent("web", "3")) == []
    assert {row["tenant"]: row["requests"] for row in used(api, sent("web"), by="tenant")}["web"] == 2


def test_an_admin_lists_and_cancels_jobs_and_what_they_wrote_is_counted(api):
    bobs = [api.whole("/v1/jobs", headers=sent("bob"), **LONG)["id"] for _ in range(3)]
    wait_until(lambda: api.http.get(f"/v1/jobs/{bobs[0]}", headers=sent("bob")).json()["tokens"], "a token")
    users = api.whole("/v1/jobs", headers=sent("web", "9"), **LONG)["id"]
    listing = command(api, jobs, "root", "--json")
    assert [job["id"] for job in json.loads(listing)] == [*bobs[::-1], users]
    assert "secret" not in listing and "Hello" not in listing
    first = api.http.get("/v1/admin/jobs?status=active&limit=2", headers=sent("root")).json()
    rest = api.http.get(f"/v1/admin/jobs?status=active&cursor={first['next_cursor']}", headers=sent("root")).json()
    assert [job["id"] for job in first["data"] + rest["data"]] == [*bobs[::-1], users]

    for words in (["list"], ["cancel", users], ["clear", "web"]):
        with pytest.raises(BonsaiqError, match="admin = true"):
            command(api, jobs, "bob", *words)
    assert "of bob is cancelled" in command(api, jobs, "root", "cancel", bobs[2])
    assert "jobs 2, batches 0" in command(api, jobs, "root", "clear", "bob")
    assert users in command(api, jobs, "root")
    assert "jobs 1, batches 0" in command(api, jobs, "root", "clear", "web")

    ended = api.jobs(sent("bob"))
    assert [job["status"] for job in ended] == ["canceled"] * 3
    [row] = used(api, sent("bob"), by="tenant")
    for count in ("prompt_tokens", "completion_tokens"):
        assert row[count] == sum(job["usage"][count] for job in ended) > 0


def test_an_admin_sees_each_keys_last_use(api):
    api.jobs(sent("ann2"))
    keys = {row["id"]: row for row in json.loads(command(api, key, "root", "list", "--json"))}
    assert datetime.now(UTC) - datetime.fromisoformat(keys[hash_key("ann2")[:12]]["last_used"]) < timedelta(hours=1)
    assert len(keys) == len(TENANTS) and hash_key("ann2") not in str(keys)
    assert api.http.get("/v1/admin/keys", headers=sent("web")).status_code == 403


def test_odd_queries_and_paths_give_no_server_error(api):
    odd = [
        "",
        "0",
        "-1",
        "9" * 30,
        "%00",
        "%ff",
        "*",
        "a:b",
        "a:1",
        "盆",
        "0001-01-01",
        "9999-12-31",
        "9999w",
        "x" * 999,
    ]
    queries = {
        "usage": "since until by tenant user",
        "admin/jobs": "tenant status limit cursor",
        "files": "purpose limit order after",
        "batches": "limit after",
    }
    asked = [("GET", f"{path}?{name}={{}}") for path, names in queries.items() for name in names.split()]
    asked += [("DELETE", path) for path in ("admin/jobs/{}", "admin/tenants/{}/jobs", "files/{}")]
    asked += [("GET", "files/{}/content"), ("GET", "batches/{}"), ("POST", "batches/{}/cancel")]
    for method, path in asked:
        for value in odd:
            response = api.http.request(method, f"/v1/{path.format(value)}", headers=sent("root"))
            assert response.status_code < 500, (path, value)


def test_no_route_gives_a_tenant_a_model_that_it_may_not_use(api):
    headers = sent("intern")
    assert [model["id"] for model in api.http.get("/v1/models", headers=headers).json()["data"]] == [
        "sapling",
        "french",
    ]
    assert "dear" not in api.http.get("/api/tags", headers=headers).text
    assert api.whole("/v1/completions", headers=headers, prompt="Hi")["model"] == "sapling"
    posts = ["/v1/chat/completions", "/v1/messages", "/v1/jobs", "/apply-template", "/api/chat", "/api/show"]
    for name in (DEAR, "best", "gpt-5"):
        answers = [api.post(path, headers, model=name, messages=user("Hi"), max_tokens=1) for path in posts]
        answers.append(api.post("/tokenize", headers, model=name, content="Hi"))
        answers += [api.http.get(path, params={"model": name}, headers=headers) for path in ("/props", "/slots")]
        for answer in answers:
            assert answer.status_code == 404 and "may not use" in answer.text, answer.url


@pytest.mark.parametrize(
    ("path", "body", "own"),
    [
        (
            "/v1/chat/completions",
            {"messages": user("Hi")},
            {"messages": [{"role": "developer", "content": "Be brief."}, *user("Hi")]},
        ),
        ("/v1/messages", {"messages": user("Hi"), "max_tokens": 1}, {"system": "Be brief."}),
        ("/v1/responses", {"input": "Hi"}, {"instructions": "Be brief."}),
        ("/api/generate", {"prompt": "Hi"}, {"system": "Be brief."}),
    ],
)
def test_a_presets_system_prompt_opens_a_chat_that_has_none(api, path, body, own):
    def prompt(**fields):
        assert api.post(path, sent("root"), model="french", **fields).is_success
        return served().tokenizer.decode(api.worker.stepper.started[-1][1].prompt)

    assert RULE in prompt(**body)
    replaced = prompt(**body | own)
    assert "Be brief." in replaced and RULE not in replaced
