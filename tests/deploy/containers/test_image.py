"""The image by itself: the README's line, its health check, and life under a cgroup's limits."""

import contextlib
import os
import re
import secrets
import shlex
import tomllib

import pytest

from tests.deploy.containers.engine import docker, inspect, logs, pinned, succeeds
from tests.deploy.containers.fleet import LONG, SHORT, VERSIONS, Client, eventually
from tests.deploy.tools import status_of
from tests.support.paths import ROOT
from tests.support.random_models import llama, write_random_gguf
from tests.support.redis_server import free_port

pytestmark = pytest.mark.timeout(1800)

MACHINE = "from bonsaiq.worker.model.machine import usable_cores"
OPEN = ["--host=0.0.0.0", "--no-auth"]
README = ROOT / "README.md"
HEALTH_CHECK = ["python3", "-IS", "/opt/bonsaiq/healthcheck.py"]


class Containers:
    """All its containers, volumes and networks have `prefix` in their names, and go when it closes."""

    def __init__(self):
        self.prefix = f"bonsaiq-test-{secrets.token_hex(4)}"

    def run(self, name, *words):
        docker("run", "--detach", "--name", f"{self.prefix}-{name}", *words)
        return f"{self.prefix}-{name}"

    def start_queue(self, image, port):
        """Redis and an API. Returns the options with which a container joins them."""
        docker("network", "create", self.prefix)
        options = [f"--network={self.prefix}", f"--env=BONSAIQ_REDIS_URL=redis://{self.prefix}-redis"]
        self.run("redis", *options, pinned("redis"), "redis-server", "--protected-mode", "no")
        self.run("api", *options, f"--publish=127.0.0.1:{port}:8080", image, "api", *OPEN)
        return options

    def close(self):
        for name in docker("ps", "--all", "--quiet", f"--filter=name={self.prefix}").split():
            docker("rm", "--force", "--volumes", name)
        for kind in ("volume", "network"):
            for name in docker(kind, "ls", "--quiet", f"--filter=name={self.prefix}").split():
                docker(kind, "rm", name)


@pytest.fixture
def containers(image):
    with contextlib.closing(Containers()) as containers:
        yield containers


def wait_for(container, condition, what):
    def met():
        assert inspect(container)["State"]["Running"], logs(container)
        return condition()

    return eventually(met, what)


def test_the_image_is_labelled_and_holds_no_build_tools(image):
    config = inspect(image)["Config"]
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert config["Labels"]["org.opencontainers.image.version"] == version
    assert (config["Volumes"], config["Healthcheck"]["Test"]) == ({"/data": {}}, ["CMD", *HEALTH_CHECK])
    assert docker("run", "--rm", "--read-only", image, "--version").startswith(f"bonsaiq {version} ")
    # Slimming must have broken no library, whichever command loads it.
    script = """if True:
        import importlib, pathlib, shutil, site
        import hf_xet, PIL.Image, PIL.JpegImagePlugin, PIL.WebPImagePlugin
        top = pathlib.Path(site.getsitepackages()[0])
        for path in (top / "bonsaiq").rglob("[a-z]*.py"):
            importlib.import_module(".".join(path.relative_to(top).with_suffix("").parts))
        print([name for name in ("gcc", "pip", "make") if shutil.which(name)])
    """
    assert docker("run", "--rm", "--entrypoint=python", image, "-c", script) == "[]"


def test_the_readmes_line_serves_a_model_and_keeps_its_jobs(containers, image, hub):
    line = re.search(r"^docker run (.*)$", README.read_text().replace("\\\n", ""), re.MULTILINE)[1]
    port = free_port()
    line = line.replace(":8080:", f":{port}:").replace("bonsaiq-", f"{containers.prefix}-")
    line = re.sub(r"--model \S+", f"--model {VERSIONS[0]}", line.replace(" bonsaiq serve", f" {image} serve"))
    words, client = (
        [f"--env=HF_ENDPOINT={hub.url}", *shlex.split(line, comments=True)],
        Client(f"http://127.0.0.1:{port}"),
    )

    first = containers.run("first", *words)
    wait_for(first, lambda: inspect(first)["State"]["Health"]["Status"] == "healthy", "health")
    assert client.http.get("/v1/models", headers={"Host": "rebound.example"}).status_code == 403
    short = client.ended(client.submit(SHORT[0]))
    job = client.begun(client.submit(LONG))
    docker("rm", "--force", first)

    hub.downloads.clear()
    second = containers.run("second", *words)
    wait_for(second, lambda: status_of(f"http://127.0.0.1:{port}/health") == 200, "the second container")
    ended = client.ended(job["id"])
    assert (ended["text"], ended["worker"] == job["worker"]) == (client.text(LONG), False)
    assert (client.job(short["id"])["text"], hub.downloads) == (short["text"], [])
    docker("stop", "--time=120", second)
    assert inspect(second)["State"]["ExitCode"] == 0


@pytest.mark.parametrize(
    ("options", "flags"), [([], ["--port", "9000"]), (["--env=BONSAIQ_PORT=9000"], ["--host=0.0.0.0", "--no-auth"])]
)
def test_the_health_check_finds_the_port_and_fails_without_redis(containers, image, options, flags):
    api = containers.run("api", "--network=none", *options, image, "api", "--redis-url=unix:///nothing", *flags)
    script = f"{shlex.join(HEALTH_CHECK)} 2>&1; echo exit $?"
    said = wait_for(api, lambda: "refused" not in (text := docker("exec", api, "sh", "-c", script)) and text, "the API")
    assert re.fullmatch(r"/readyz: 503 .*Redis.*\nexit 1", said)


def test_what_was_erased_leaves_the_volume_of_redis(containers, checkout):
    settings = [f"--volume={checkout.folder}/deploy/redis:/etc/redis:ro", f"--env-file={checkout.secrets}/redis.env"]
    settings += ["--env=REWRITE_EVERY_S=1", "--user=999:999", "--read-only", "--network=none"]
    redis = containers.run("redis", *settings, pinned("redis"), "sh", "/etc/redis/start")

    def holds():
        return succeeds("docker", "exec", redis, "grep", "-rF", "q7Zk-xW2", "/data")

    wait_for(redis, lambda: succeeds("docker", "exec", redis, "redis-cli", "-e", "set", "job", "q7Zk-xW2"), "Redis")
    wait_for(redis, holds, "the write")
    docker("exec", redis, "redis-cli", "-e", "del", "job")
    wait_for(redis, lambda: not holds(), "a rewrite")


def test_two_containers_read_a_prompt_together(containers, image, tmp_path):
    model = write_random_gguf(tmp_path / "deep.gguf", llama(16, width=512, ffn_width=4096, head_size=64), "Q4_K")
    port = free_port()
    client = Client(f"http://127.0.0.1:{port}")
    options = [*containers.start_queue(image, port), "--cpus=0.5", f"--volume={model}:/deep.gguf:ro"]
    body = {"prompt": list(range(100, 600)) * 4, "max_tokens": 8, "logprobs": 1, "seed": 1, "cache_prompt": False}
    replies = []
    for count in (1, 2):
        worker = containers.run(f"worker-{count}", *options, image, "worker", "--model=/deep.gguf")
        wait_for(worker, lambda count=count: len(client.workers()) == count, "the worker")
        replies.append(client.complete(body))
    assert [reply["timings"]["prefill_workers"] for reply in replies] == [1, 2]
    assert replies[0]["choices"] == replies[1]["choices"]


@pytest.fixture(scope="module")
def hungry_model(tmp_path_factory):
    """Its KV fills a gigabyte with little arithmetic."""
    path = tmp_path_factory.mktemp("hungry") / "hungry.gguf"
    architecture = llama(16, width=64, ffn_width=1024, heads=16, kv_heads=16, head_size=256)
    return write_random_gguf(path, architecture, "F16", context=32768)


@pytest.mark.parametrize("command", ["worker", "serve"])
def test_a_full_cache_and_store_stay_within_the_limits(containers, image, hungry_model, command):
    # The container must read the file itself, to be charged for its pages.
    with hungry_model.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    port, limit = free_port(), 1200 * 2**20
    client = Client(f"http://127.0.0.1:{port}")
    limited = ["--cpus=1.5", f"--memory={limit}", f"--memory-swap={limit}", "--read-only", "--tmpfs=/tmp"]
    limited += [f"--volume={hungry_model}:/hungry.gguf:ro"]
    flags = ["--model=/hungry.gguf", "--metrics-port=9100", "--cache-store=/data/store"]
    if command == "worker":
        subject = containers.run(command, *limited, *containers.start_queue(image, port), image, command, *flags)
    else:
        subject = containers.run(command, *limited, f"--publish=127.0.0.1:{port}:8080", image, command, *OPEN, *flags)
    wait_for(subject, lambda: status_of(f"http://127.0.0.1:{port}/health") == 200, "the model")
    (worker,) = client.get("/v1/status")["workers"]

    def metric(name):
        script = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:9100/metrics').read().decode())"
        return float(
            re.search(rf"^bonsaiq_worker_{name} (\S+)", docker("exec", subject, "python", "-c", script), re.M)[1]
        )

    def usage():
        """From the files of cgroup v1, or else of v2."""
        script = "cd /sys/fs/cgroup; cat memory/*.oom_control memory/memory.max_usage* || cat memory.events memory.peak"
        *counts, peak = docker("exec", subject, "sh", "-c", script).splitlines()
        return counts, int(peak)

    def overfill(firsts):
        prompts = [[first] + [100] * (worker["context_limit"] - 3) for first in firsts]
        jobs = [client.submit({"prompt": prompt, "max_tokens": 2}) for prompt in prompts]
        wait_for(subject, lambda: client.job(jobs[-1])["status"] == "finished", "the jobs")
        assert {(job["status"], job["worker"]) for job in map(client.ended, jobs)} == {("finished", worker["name"])}

    # Five prompts fill the cache. The store's pages take up the rest, and then the kernel must reclaim them.
    for first in range(0, 50, 5):
        was_at_limit = usage()[1] > 0.99 * limit
        overfill(range(first, first + 5))
        if was_at_limit:
            break
    assert was_at_limit
    assert metric("kv_cache_filled_perc") > 0.9
    assert metric("store_written_bytes_total") > limit / 3
    assert "oom_kill 0" in usage()[0]
    assert succeeds("docker", "exec", subject, *HEALTH_CHECK)
    assert docker("exec", subject, "python", "-c", f"{MACHINE}; print(usable_cores())") == "1"
