"""One `serve` with several models, as a user runs it."""

import contextlib
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.fleet.test_serve import assert_nothing_is_left, children, refusal
from tests.support.paths import DATA, SAPLING
from tests.support.redis_server import free_port
from tests.support.service import BONSAIQ, Process, Serve

OTHER = DATA / "sapling/sapling-PTQ1_0.gguf"
# A worker of Sapling plans 0.6 GB with these, and the service keeps 0.5 GB for itself.
SMALL = ("--threads", 1, "--cache-store", "none", "--checkpoints", 2)
FOR_ONE, FOR_TWO = 1_300_000_000, 1_900_000_000
REQUEST = {"prompt": "Once", "max_tokens": 8, "seed": 1, "return_tokens": True, "ignore_eos": True}


def tables(path, **models):
    path.write_text("".join(f'[models.{name}]\nmodel = "{model}"\n' for name, model in models.items()))
    return path


def states(serve):
    return {model["id"]: model["state"] for model in serve.http.get("/v1/models").json()["data"]}


def complete(serve, name, **fields):
    response = serve.http.post("/completion", json=REQUEST | {"model": name} | fields)
    assert response.is_success, response.text
    return response.json()["tokens"]


def resident_bytes(serve):
    total = 0
    for process in (psutil.Process(serve.pid), *children(serve)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def test_three_models_in_memory_for_two(tmp_path):
    config = tables(tmp_path / "config.toml", ash=SAPLING, elm=SAPLING, oak=SAPLING)
    with (
        Serve("--config", config, "--memory-limit", FOR_TWO, *SMALL, model=None) as serve,
        ThreadPoolExecutor(6) as pool,
    ):
        assert states(serve) == {"ash": "ready", "elm": "ready", "oak": "idle"}
        assert serve.http.get("/props?model=oak").is_success and states(serve)["oak"] == "idle"
        assert "model: is required" in serve.http.post("/completion", json=REQUEST).text

        requests = [(name, seed) for seed in range(6) for name in ("oak", "ash", "elm")]
        replies = [pool.submit(complete, serve, name, seed=seed, max_tokens=40) for name, seed in requests]
        most_workers = most_bytes = 0

        def watch():
            nonlocal most_workers, most_bytes
            most_workers = max(most_workers, len(children(serve, " worker ")))
            most_bytes = max(most_bytes, resident_bytes(serve))
            return all(reply.done() for reply in replies)

        serve.wait_until(watch, "every reply")
        tokens = [reply.result() for reply in replies]
        assert tokens[0::3] == tokens[1::3] == tokens[2::3] and len({tuple(each) for each in tokens}) == 6
        assert most_workers == 2 and most_bytes < FOR_TWO
        assert 1 <= serve.log.count("Unloading") <= 6, "the requests for a model are served together"
        assert_nothing_is_left(serve, signal.SIGTERM, 0)


@pytest.mark.slow
def test_a_reply_that_is_cut_off_to_make_room_goes_on_as_it_would_have(tmp_path):
    config = tables(tmp_path / "config.toml", ash=SAPLING, elm=OTHER)
    with Serve("--config", config, "--memory-limit", FOR_ONE, "--drain-timeout", 0, *SMALL, model=None) as serve:
        with ThreadPoolExecutor(2) as pool:

            def keep_busy():
                tokens = [complete(serve, "ash", max_tokens=3000)]
                while "Unloading elm" not in serve.log:
                    tokens.append(complete(serve, "ash", max_tokens=3000))
                return tokens

            busy = [pool.submit(keep_busy) for _ in range(2)]
            serve.wait_until(lambda: serve.http.get("/v1/status").json()["workers"][0]["running"] == 2, "both to run")
            assert complete(serve, "elm")
            replies = [reply for each in busy for reply in each.result()]
        assert re.search(r"is draining [12] jobs", serve.log)
        assert replies == [complete(serve, "ash", max_tokens=3000)] * len(replies)


def test_an_idle_model_leaves_and_its_next_job_says_loading(tmp_path):
    shutil.copy(SAPLING, path := tmp_path / "oak.gguf")
    with Serve("--idle-unload", 0.5, *SMALL, model=path) as serve:

        def unloaded():
            serve.wait_until(lambda: not children(serve, " worker ") and states(serve) == {"oak": "idle"}, "an unload")

        unloaded()
        assert serve.http.get("/health").is_success
        job = serve.http.post("/v1/jobs", json=REQUEST).json()
        job = serve.http.get(f"/v1/jobs/{job['id']}").json()
        assert (job["status"], job["loading"], job["blocked"]) == ("queued", True, "The model is loading.")
        assert serve.http.get("/v1/status").json()["models"] == [{"name": "oak", "state": "loading", "jobs": 1}]
        stream = serve.http.post("/completion", json=REQUEST | {"stream": True}).text
        assert stream.startswith(": loading\n\n") and '"tokens_predicted":8' in stream

        unloaded()
        path.unlink()
        response = serve.http.post("/completion", json=REQUEST)
        assert response.status_code == 503 and "cannot be loaded" in response.text
        shutil.copy(OTHER, path)
        serve.wait_for_log("The files of oak have changed")
        unloaded()
        assert complete(serve, "oak")
        assert_nothing_is_left(serve, signal.SIGINT, 0)


def test_sighup_adds_and_removes_models(tmp_path):
    config = tables(tmp_path / "config.toml", ash=SAPLING)
    with Serve("--config", config, *SMALL, model=None) as serve:

        def reload(**models):
            tables(config, **models)
            serve.signal(signal.SIGHUP)

        [first] = children(serve, " worker ")
        reload(ash=SAPLING, elm=tmp_path / "missing.gguf")
        serve.wait_for_log("The models stay as they are. elm: .*no such file")
        reload(ash=SAPLING, elm=OTHER)
        serve.wait_until(lambda: states(serve) == {"ash": "ready", "elm": "ready"}, "a second model")
        assert first.is_running() and complete(serve, "elm")

        body = REQUEST | {"model": "ash", "max_tokens": 1500, "stream": True}
        with serve.http.stream("POST", "/completion", json=body) as stream:
            lines = stream.iter_lines()
            next(lines)
            reload(elm=OTHER)
            assert '"tokens_predicted":1500' in [line for line in lines if line][-1]
        serve.wait_until(lambda: states(serve) == {"elm": "ready"} and not first.is_running(), "the first to go")
        assert_nothing_is_left(serve, signal.SIGTERM, 0)


def test_the_only_model_gives_up_its_name_and_its_memory_to_the_next(tmp_path):
    config = tables(tmp_path / "config.toml", ash=SAPLING)
    with Serve("--config", config, "--memory-limit", 700_000_000, *SMALL, model=None) as serve:
        [first] = children(serve, " worker ")
        tables(config, elm=OTHER)
        serve.signal(signal.SIGHUP)
        serve.wait_for_log("Loading elm")
        assert not first.is_running() or first.status() == psutil.STATUS_ZOMBIE
        assert complete(serve, "elm")
        assert states(serve) == {"elm": "ready"}


@pytest.mark.slow
def test_a_sighup_during_the_start_is_not_lost(tmp_path):
    config = tables(tmp_path / "config.toml", ash=SAPLING)
    with Process("serve", "--port", 0, "--config", config, *SMALL) as serve:
        serve.wait_until(lambda: children(serve, " worker "), "a worker")
        tables(config, ash=SAPLING, elm=OTHER)
        serve.signal(signal.SIGHUP)
        serve.wait_for_log("Worker .* serves elm")


def test_busy_models_divide_the_cores_and_one_alone_has_all_its_threads(tmp_path):
    ports = {"ash": free_port(), "elm": free_port()}
    config = tmp_path / "config.toml"
    config.write_text("".join(f'[models.{n}]\nmodel = "{SAPLING}"\nmetrics-port = {p}\n' for n, p in ports.items()))
    on_one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *BONSAIQ]
    with Serve("--config", config, *SMALL, "--threads", 3, model=None, command=on_one_core) as serve:

        def threads(name):
            text = serve.http.get(f"http://127.0.0.1:{ports[name]}/metrics").text
            return float(re.search(r"(?m)^bonsaiq_worker_threads (.*)", text)[1])

        def keep_busy(name):
            body = REQUEST | {"model": name, "max_tokens": 3000}
            return [serve.http.post("/v1/jobs", json=body).json()["id"] for _ in range(12)]

        assert complete(serve, "ash")
        assert threads("ash") == 3
        jobs = keep_busy("elm")
        keep_busy("ash")
        serve.wait_until(lambda: threads("ash") == threads("elm") == 1, "each to give way")
        for job in reversed(jobs):
            serve.http.delete(f"/v1/jobs/{job}")
        serve.wait_until(lambda: threads("ash") == 3, "the cores to come back")


def test_two_models_with_one_name_or_a_bad_one_among_several_are_refused():
    serve = ["serve", "--port", 0, "--model", SAPLING, "--model"]
    assert "2 models are called sapling-PQ2_0-mtp" in refusal(*serve, SAPLING)
    assert "missing.gguf: no such file" in refusal(*serve, "missing.gguf")
