"""Files and Batches, through the real `openai` client."""

import codecs
import json
import random

import openai
import pytest

from bonsaiq.api.access.config_file import hash_key
from bonsaiq.api.batches.input import MAX_REQUESTS
from bonsaiq.api.batches.run import WINDOW_BYTES, WINDOW_JOBS
from bonsaiq.queue.keys import OWN_PREFIX
from tests.api.batches.calls import await_batch, jsonl, line, rows, start
from tests.api.harness import BREAK, ENDLESS
from tests.api.served import user
from tests.support.redis_server import wait_until

LONG = {"prompt": ENDLESS, "max_tokens": 1001}
CHAT = "/v1/chat/completions"


def jobs(team, key):
    return team.api.jobs({"X-Api-Key": key})


def space(team):
    return int(team.redis.client.hget(f"{OWN_PREFIX}shelf_space", "*") or 0)


def test_each_line_gets_its_routes_answer_or_an_error_with_its_number(team):
    ann, good = team.client("ann"), {"messages": user("Hi"), "max_tokens": 60, "n": 2}
    content = jsonl(
        line("a", CHAT, **good),
        b"\n{oops\n",
        line("b", CHAT, messages=user("Hi"), top_p="high"),
        line("c", "/v1/embeddings"),
        line("d", CHAT, messages=user(BREAK)),
        b'"\xff"\n',
        good | {"stream": True, "priority": "interactive"},
    )
    batch = await_batch(ann, start(ann, content, CHAT, metadata={"run": "7"}))
    assert (batch.status, batch.metadata, batch.model) == ("completed", {"run": "7"}, "sapling")
    assert batch.request_counts.to_dict() == {"total": 7, "completed": 2, "failed": 5}
    assert jobs(team, "ann") == []
    openai.types.Batch.model_validate(batch.to_dict())

    direct, answers = ann.chat.completions.create(model="sapling", **good).to_dict(), rows(ann, batch.output_file_id)
    assert [(row["custom_id"], row["line"], row["error"]) for row in answers] == [("a", 1, None), (None, 8, None)]
    for row in answers:
        assert [row["response"]["body"][name] for name in ("choices", "usage")] == [direct["choices"], direct["usage"]]
    assert batch.usage.total_tokens == 2 * direct["usage"]["total_tokens"]
    errors = rows(ann, batch.error_file_id)
    assert [row["custom_id"] for row in errors] == [None, "b", "c", "d", None]
    causes = ["3: it is not valid JSON", "4: top_p", f"5: `url` should be {CHAT}", "6: the grammar", "7: it is not"]
    for row, cause in zip(errors, causes, strict=True):
        assert row["error"]["message"].startswith(f"line {cause}")
    assert errors[1]["response"]["status_code"] == 400


@pytest.mark.parametrize(
    ("endpoint", "body", "kind"),
    [("/v1/responses", {"input": "Hi"}, "response"), ("/v1/messages", {"messages": user("Hi")}, "message")],
)
def test_other_dialects(team, endpoint, body, kind):
    ann = team.client("ann")
    [row] = rows(ann, await_batch(ann, start(ann, jsonl(line(1, endpoint, **body)), endpoint)).output_file_id)
    assert kind in (row["response"]["body"].get("object"), row["response"]["body"].get("type"))


ONE = jsonl(line(1, prompt="Hi"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the input holds no requests"),
        (ONE.decode().encode("utf-16"), "the input is not UTF-8 text"),
        (codecs.BOM_UTF8 + b"\r\n[" + ONE + b"]", "the input is a JSON array"),
        (json.dumps(json.loads(ONE), indent=2).encode(), "line 1: it is not valid JSON"),
        (ONE + b"\r\n" + ONE, "line 3: its `custom_id` is also that of line 1"),
        (b"{}\n" * 50_001, "the input has more than 50,000 requests; split it at line 50001"),
    ],
    ids=range(6),
)
def test_a_file_whose_results_could_not_be_used_fails_before_anything_runs(team, content, cause):
    ann, started = team.client("ann"), len(team.worker.stepper.started)
    batch = await_batch(ann, start(ann, content))
    assert (batch.status, batch.output_file_id, len(team.worker.stepper.started)) == ("failed", None, started)
    assert batch.errors.data[0].message.startswith(cause)


def test_a_batch_is_fed_as_the_queue_drains_and_outlives_its_deleted_input(team):
    tight = team.client("tight")
    team.worker.stepper.gate.clear()
    batch = start(tight, jsonl(*(line(number, prompt="Hi") for number in range(12))))
    wait_until(lambda: len(jobs(team, "tight")) == 2)
    tight.files.delete(batch.input_file_id)
    assert list(tight.files.list()) == []
    assert [job["priority"] for job in jobs(team, "tight")] == ["background"] * 2
    team.worker.stepper.gate.set()
    batch = await_batch(tight, batch)
    assert [row["custom_id"] for row in rows(tight, batch.output_file_id)] == list(map(str, range(12)))
    assert not team.redis.client.exists(f"{OWN_PREFIX}file:{batch.input_file_id}")


@pytest.mark.slow
def test_the_longest_batch_holds_only_its_files_and_a_window_of_jobs(team):
    def held():
        return team.redis.client.info("memory")["used_memory"] - space(team)

    ann, before = team.client("ann"), held()
    batch = start(ann, jsonl(*({"prompt": "Hi", "max_tokens": 1} for _ in range(MAX_REQUESTS))))

    def has_turned_its_window_over(batch):
        assert team.redis.client.zcard(f"{OWN_PREFIX}jobs:ann") <= WINDOW_JOBS
        assert held() - before <= WINDOW_BYTES
        return batch.request_counts.completed > 2 * WINDOW_JOBS

    team.worker.stepper.gate.clear()
    wait_until(lambda: team.redis.client.zcard(f"{OWN_PREFIX}jobs:ann") >= 250, "a full window", timeout_s=120)
    team.worker.stepper.gate.set()
    await_batch(ann, batch, has_turned_its_window_over)
    batch = await_batch(ann, ann.batches.cancel(batch.id))
    results = rows(ann, batch.output_file_id) + rows(ann, batch.error_file_id)
    assert sorted(row["line"] for row in results) == list(range(1, MAX_REQUESTS + 1))
    assert jobs(team, "ann") == []


@pytest.mark.parametrize("cause", ["owner", "admin", "revoked", "window"])
def test_a_batch_that_is_stopped_keeps_its_finished_replies_and_lists_the_rest(team, cause):
    name = "gone" if cause == "revoked" else "bob"
    client, ending = team.client(name), "expired" if cause == "window" else "cancelled"
    # The second ends before the first, so it is not yet in the output when the batch stops.
    batch = start(client, jsonl(line(0, **LONG), line(1, prompt="Hi"), *(line(n, **LONG) for n in range(2, 5))))
    wait_until(lambda: len(jobs(team, name)) == 5 and "finished" in [job["status"] for job in jobs(team, name)])
    if cause == "owner":
        assert client.batches.cancel(batch.id).status == "cancelling"
    elif cause == "admin":
        answer = team.api.http.delete("/v1/admin/tenants/bob/jobs", headers={"X-Api-Key": "root"}).json()
        assert answer["canceled_batches"] == 1
    elif cause == "window":
        team.redis.client.hset(f"{OWN_PREFIX}batch:{batch.id}", "expires", batch.created_at)
    else:
        team.config.write_text(team.config.read_text().replace(hash_key("gone"), hash_key("successor")))
        client = team.client("successor")
    batch = await_batch(client, batch)
    assert (batch.status, jobs(team, client.api_key)) == (ending, [])
    assert [row["custom_id"] for row in rows(client, batch.output_file_id)] == ["1"]
    errors = rows(client, batch.error_file_id)
    assert [row["custom_id"] for row in errors] == ["0", "2", "3", "4"]
    assert {row["error"]["code"] for row in errors} == {f"batch_{ending}"}


def test_files_are_listed_read_and_deleted_and_their_space_is_bounded(team):
    web, before = team.client("web"), space(team)
    content = random.Random(1).randbytes(300_000)
    files = [web.files.create(file=(f"盆栽 {n}.jsonl", content), purpose="batch") for n in range(3)]
    assert (files[0].bytes, files[0].filename) == (300_000, "盆栽 0.jsonl")
    assert web.files.content(files[1].id).content == content
    assert list(web.files.list(limit=2)) == files[::-1]
    assert list(web.files.list(limit=1, order="asc")) == files
    assert list(web.files.list(purpose="batch_output")) == []
    held = space(team)
    with pytest.raises(openai.APIStatusError, match=r"413.*Delete some"):
        web.files.create(file=content, purpose="batch")
    with pytest.raises(openai.BadRequestError, match="purpose"):
        web.files.create(file=ONE, purpose="fine-tune")
    assert space(team) == held

    assert web.files.delete(files[0].id).deleted
    team.redis.client.zadd(f"{OWN_PREFIX}shelf_due", {f"file {file.id}": 0 for file in files[1:]}, xx=True)
    wait_until(lambda: not list(web.files.list()), "the files to expire")
    assert space(team) == before


def test_a_batch_waits_while_its_tenant_has_no_space_for_results(team):
    tight = team.client("tight")
    team.worker.stepper.gate.clear()
    batch = start(tight, jsonl(*(line(number, prompt="Hi") for number in range(3))))
    wait_until(lambda: len(jobs(team, "tight")) == 2)
    team.redis.client.hincrby(f"{OWN_PREFIX}shelf_space", "tight", 1 << 20)
    held_until = team.redis.client.hget(f"{OWN_PREFIX}batch:{batch.id}", "held_until")
    wait_until(lambda: int(team.redis.client.hget(f"{OWN_PREFIX}batch:{batch.id}", "held_until")) > int(held_until))
    team.worker.stepper.gate.set()
    waiting = await_batch(tight, batch, lambda batch: batch.request_counts.completed == 2)
    assert "--file-space" in waiting.blocked
    team.redis.client.hincrby(f"{OWN_PREFIX}shelf_space", "tight", -1 << 20)
    assert await_batch(tight, batch).request_counts.completed == 3


def test_another_tenants_file_or_batch_is_a_404(team):
    one_user = team.client("web").with_options(default_headers={"X-OpenWebUI-User-Id": "1"})
    batch = await_batch(one_user, start(one_user, ONE))
    assert [each.id for each in one_user.batches.list(limit=1)] == [batch.id]
    other_user = team.client("web").with_options(default_headers={"X-OpenWebUI-User-Id": "2"})
    for other in (team.client("bob"), team.client("root"), other_user):
        calls = [
            (call, batch.output_file_id) for call in (other.files.retrieve, other.files.content, other.files.delete)
        ]
        for call, name in [*calls, (other.batches.retrieve, batch.id), (other.batches.cancel, batch.id)]:
            with pytest.raises(openai.NotFoundError):
                call(name)
        with pytest.raises(openai.NotFoundError):
            other.batches.create(input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h")
        assert batch.id not in [each.id for each in other.batches.list()]
        assert batch.input_file_id not in [each.id for each in other.files.list()]
    assert len(rows(one_user, batch.output_file_id)) == 1


def test_damaged_forms_bodies_and_lines_give_no_server_error(team):
    draw, http, headers = random.Random(2), team.api.http, {"X-Api-Key": "ann"}
    request = http.build_request("POST", "/v1/files", data={"purpose": "batch"}, files={"file": b"{}"}, headers=headers)
    form, headers_of_form = request.read(), headers | {"Content-Type": request.headers["content-type"]}
    statuses = set()
    for _ in range(100):
        place = draw.randrange(len(form))
        damaged = (
            form[:place]
            + draw.choice([b"", b"\0", b"\xff", b"\r\n", b'"', b"*="])
            + form[place + draw.choice([1, 9, 999]) :]
        )
        statuses.add(http.post("/v1/files", content=damaged, headers=headers_of_form).status_code)
    assert statuses == {200, 400}

    odd = [None, True, -1, 1e300, "", "\0", "x" * 600, [], [[]], {}, {"a": {}}]
    order = {"input_file_id": "file-none", "endpoint": CHAT}
    for name in ("input_file_id", "endpoint", "completion_window", "metadata", "output_expires_after", "user"):
        answers = [http.post("/v1/batches", json=order | {name: value}, headers=headers) for value in odd]
        assert {answer.status_code for answer in answers} <= {400, 404}

    plain = {"url": "/v1/completions", "body": {"prompt": "Hi", "max_tokens": 1}}
    lines = [plain | {name: value} for name in ("custom_id", "method", "url", "body") for value in odd]
    lines += [plain["body"] | {name: value} for name in ("model", "prompt", "n") for value in odd]
    ann = team.client("ann")
    batch = await_batch(ann, start(ann, jsonl(*lines)))
    errors = rows(ann, batch.error_file_id)
    assert len(errors) + len(rows(ann, batch.output_file_id)) == len(lines)
    assert {row["error"]["code"] for row in errors} == {"invalid_line", "http_400"}
