"""`bonsaiq key`, and what a running API does as keys come and go."""

import asyncio
import json
import socket
from datetime import UTC, datetime, timedelta

import pytest
from typer.testing import CliRunner

from bonsaiq.api.access.auth import authenticate
from bonsaiq.api.access.config_file import hash_key, load_config
from bonsaiq.api.access.config_watcher import ConfigWatcher
from bonsaiq.api.access.gate import Gate
from bonsaiq.api.config import ApiConfig
from bonsaiq.api.http.errors import ApiError
from bonsaiq.cli.commands.key import app
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue.client import QueueClient
from tests.api.harness import ENDLESS, Api, scripted_worker
from tests.support.redis_server import wait_until


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys.toml"


def make(path, *arguments):
    return run(*arguments, "--config", path).stdout.strip()


def listed(path):
    return json.loads(run("list", "--json", "--config", path).stdout)


def sent(key):
    return {"X-Api-Key": key}


def test_only_a_hash_is_stored(path):
    key = make(path, "ann", "--admin")
    printed = run("webui", "--front-end")
    path.write_text(path.read_text() + printed.stdout)

    assert authenticate(load_config(path), {"x-api-key": key}).admin
    assert authenticate(load_config(path), {"x-api-key": printed.stderr.split()[-1]}).key.front_end
    assert "bq-" not in path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600


def test_listing_shows_labels_as_text_and_makes_no_key(path):
    label = 'Ann\'s "盆栽👩\u200d🌾"\xa0\\ [bold]laptop'
    key = make(path, "ann", "--label", label, "--expires", "2d")
    before = path.read_text()
    [row] = listed(path)
    assert (row["id"], row["tenant"], row["label"]) == (hash_key(key)[:12], "ann", label)
    assert timedelta(hours=47) < datetime.fromisoformat(row["expires"]) - datetime.now(UTC) <= timedelta(days=2)
    assert label in run("list", "--config", path).stdout
    assert path.read_text() == before


def test_a_key_is_revoked_by_its_id_or_by_itself_and_the_rest_of_the_file_stays(path):
    path.write_bytes(b"\xef\xbb\xbf# Ours\r\n[defaults]\r\nweight = 2")
    keys = [make(path, tenant) for tenant in ("ann", "bob", "cat")]
    before = path.read_bytes()
    assert "of ann" in make(path, "revoke", hash_key(keys[0])[:12].upper())
    assert "of cat" in make(path, "revoke", keys[2])
    assert "already" in make(path, "revoke", keys[2])
    assert [row["tenant"] for row in listed(path)] == ["bob"]
    assert path.read_bytes().startswith(before)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["revoke"], "key revoke ID"),
        (["ann", "bob"], "key revoke ID"),
        (["revoke", "bq-unknown"], "has no such key"),
        (["revoke", ""], "has no such key"),
        (["revoke", "0000"], "2 keys begin so"),
        (["a b"], "a tenant's name"),
        (["ann", "--label", "two\nlines"], "--label: should be one line"),
        (["ann", "--expires", "2020-01-01"], "has passed"),
        (["ann", "--expires", "01/02/2040"], "should look like"),
        (["ann", "--expires", "9" * 30 + "d"], "should look like"),
    ],
)
def test_bad_arguments_change_nothing(path, arguments, cause):
    text = "".join(f'[[keys]]\ntenant = "ann"\nsha256 = "{number:064}"\n' for number in (1, 2))
    path.write_text(text)
    with pytest.raises(BonsaiqError, match=cause):
        make(path, *arguments)
    assert path.read_text() == text


def test_a_broken_file_is_left_alone(path):
    path.write_text("keys = 3")
    with pytest.raises(BonsaiqError, match=r"keys\.toml: "):
        make(path, "ann")
    assert path.read_text() == "keys = 3"


def test_a_file_that_is_being_saved_is_not_taken_for_one_without_keys(path):
    make(path, "ann")
    text, watcher = path.read_text(), ConfigWatcher(path)

    async def save_slowly():
        path.write_text("")
        asyncio.get_running_loop().call_later(0.1, path.write_text, text[: text.index("[[keys]]")])
        await watcher.refresh()

    asyncio.run(save_slowly())
    assert len(watcher.current.keys) == 1


def test_keys_come_and_go(path, redis_server):
    old, new, front = make(path, "ann"), make(path, "ann"), make(path, "webui", "--front-end")
    second_front = make(path, "webui", "--front-end")
    with scripted_worker(redis_server.url), Api(redis_server.url, "--config", path) as api:
        assert api.http.get("/v1/jobs", headers=sent(old) | {"Origin": "https://page.example"}).is_success
        doomed = api.whole("/v1/jobs", headers=sent(old), prompt=ENDLESS, n=3)["ids"]
        kept = api.whole("/v1/jobs", headers=sent(new), prompt=ENDLESS)["id"]
        users = api.whole("/v1/jobs", headers=sent(front), prompt=ENDLESS, user="cat")["id"]

        body = json.dumps({"prompt": ENDLESS}).encode()
        with socket.create_connection(("127.0.0.1", api.port)) as upload:
            head = f"POST /v1/jobs HTTP/1.1\r\nX-Api-Key: {old}\r\nContent-Length: {len(body)}\r\n"
            upload.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
            assert b" 100 " in upload.recv(1000)
            make(path, "revoke", old)
            assert api.http.get("/v1/jobs", headers=sent(old)).json()["error"]["message"] == "the API key was revoked"
            upload.sendall(body)
            assert b" 401 " in upload.recv(1000)
        expected = {kept: "running"} | dict.fromkeys(doomed, "canceled")
        wait_until(lambda: {job["id"]: job["status"] for job in api.jobs(sent(new))} == expected)

        # Taking a key out by hand revokes it too.
        path.write_text(path.read_text().replace(hash_key(front), "0" * 64))
        api.await_status(users, "canceled", sent(second_front) | {"X-OpenWebUI-User-Id": "cat"})

    make(path, "revoke", new)
    newest = make(path, "ann")
    with Api(redis_server.url, "--config", path) as api:
        api.await_status(kept, "canceled", sent(newest))
        path.write_text("")
        for headers in ({}, sent(newest)):
            refused = api.http.get("/v1/jobs", headers=headers)
            assert (refused.status_code, "--no-auth" in refused.text) == (401, True)

    with Api(redis_server.url, "--config", path) as api:
        assert api.http.get("/v1/jobs").status_code == 401


def test_a_later_start_is_closed_if_it_has_the_same_port_or_file_until_no_auth(path, redis_server):
    async def start(**options):
        settings = ApiConfig(redis_url=redis_server.url, **options)
        async with QueueClient(redis_server.url) as queue:
            gate = Gate(queue, ConfigWatcher(settings.config), settings)
            try:
                return (await gate.admit({})).tenant
            except ApiError as error:
                return error.status
            finally:
                await gate.keep_up()

    async def starts():
        make(path, "ann")
        assert await start(port=1, config=path, no_auth=True) == 401
        path.write_text("")
        assert [await start(port=1), await start(port=0, config=path), await start(port=2)] == [401, 401, "default"]
        assert await start(port=1, config=path, no_auth=True) == await start(port=1, config=path) == "default"

    asyncio.run(starts())


def test_revoked_keys_close_a_service_whose_redis_has_forgotten(path, redis_server):
    make(path, "revoke", make(path, "ann"))
    with Api(redis_server.url, "--config", path) as api:
        assert api.http.get("/v1/jobs").status_code == 401
        assert api.http.get("/v1/jobs", headers=sent(make(path, "bob"))).is_success
