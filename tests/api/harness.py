"""A real `bonsaiq api` process, and workers that play back a script in Sapling's vocabulary."""

import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from bonsaiq.protocol.events import Done, Failed, Logprobs, Tokens
from bonsaiq.text.detokenizer import Detokenizer
from tests.api.served import IM_END, served
from tests.support.fake_worker import FakeStepper, FakeWorker
from tests.support.redis_server import wait_until

THOUGHT, ANSWER = "I think so.", "Hello, 盆栽\u2028world!"
RAW_REPLY = f"{THOUGHT}\n</think>\n\n{ANSWER}"
# A prompt that holds one of these words changes the script.
ENDLESS, BREAK = "endless", "break"


def api_command(redis_url, *options):
    return [sys.executable, "-m", "bonsaiq.cli", "api", "--redis-url", redis_url, "--port", "0", *map(str, options)]


class Api:
    def __init__(self, redis_url, *options):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(api_command(redis_url, *options), stdout=log, stderr=log)
        port = wait_until(self._find_port, "the API to listen")
        self.url = f"http://127.0.0.1:{port}"
        self.port = int(port)
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    def _find_port(self):
        assert self.process.poll() is None, self.log
        match = re.search(r"Listening on http://\S+:(\d+)\n", self.log)
        return match and match[1]

    @property
    def log(self):
        return self._log.read_text()

    def post(self, path, headers=None, **body):
        return self.http.post(path, json=body, headers=headers)

    def whole(self, path, **body):
        response = self.post(path, **body)
        assert response.is_success, response.text
        return response.json()

    def stream(self, path, **body):
        """The data of each frame, with [DONE] as that string."""
        response = self.post(path, stream=True, **body)
        assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream"), response.text
        assert re.fullmatch(r"(data: [^\n\r]+\n\n)+", response.text)
        lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]

    def jobs(self, headers=None):
        return self.http.get("/v1/jobs?limit=1000", headers=headers).json()["data"]

    def await_status(self, job_id, status, headers=None):
        def reached():
            job = self.http.get(f"/v1/jobs/{job_id}", headers=headers).json()
            return job if job["status"] == status else None

        return wait_until(reached, f"the job to be {status}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.kill()
        self.process.wait()
        log = self.log
        self._folder.cleanup()
        assert "Traceback" not in log
        assert "A request failed" not in log


def named_events(lines):
    """(id, name, data) of each event in the lines of a job's stream."""
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "data" in fields:
            yield fields["id"], fields["event"], json.loads(fields["data"])
            fields = {}


def scripted_reply(generation):
    tokenizer = served().tokenizer
    prompt = tokenizer.decode(generation.prompt)
    tokens = [*tokenizer.encode(RAW_REPLY if generation.reasoning else ANSWER, parse_special=True), IM_END]
    if ENDLESS in prompt:
        tokens = itertools.cycle(tokens[:-1])
    detokenizer, count, token = Detokenizer(tokenizer), 0, None
    for count, token in enumerate(itertools.islice(tokens, generation.max_tokens), 1):
        logprobs = None
        if generation.top_logprobs is not None:
            top = [(token, -0.5), *((other, -1.0 - other) for other in range(1, generation.top_logprobs))]
            logprobs = [Logprobs(chosen=-0.5, top=top[: generation.top_logprobs])]
        yield Tokens(tokens=(token,), text=detokenizer.push(token), logprobs=logprobs)
        if BREAK in prompt and count == 2 and generation.choice == 0:
            yield Failed(code="invalid", message="the grammar allows no token")
    counts = {"prompt_tokens": len(generation.prompt), "completion_tokens": count}
    yield Done(reason="eos" if token == IM_END else "limit", prompt_ms=10, predicted_ms=20, **counts)


def scripted_worker(redis_url, *, name="sapling", **options):
    def reply(generation):
        for event in scripted_reply(generation):
            if generation.max_tokens > 1000 and ENDLESS in served().tokenizer.decode(generation.prompt):
                time.sleep(0.01)
            yield event

    card = served().card.model_copy(update={"name": name})
    return FakeWorker(redis_url, FakeStepper(reply), card, **options)
