"""A real API and queue, before a worker that says what a test tells it to, and the browsers that visit them."""

import shutil
import signal
import threading
import time
from contextlib import ExitStack, contextmanager

from bonsaiq.protocol.events import Done, Failed, Tokens
from tests.api.harness import Api
from tests.api.served import served
from tests.support.fake_worker import FakeStepper, FakeWorker
from tests.support.redis_server import RedisServer

ANSWER = "Hello, 盆栽 world!"
CONTEXT = 16384
# Keep the browsers from calling their makers' hosts.
_QUIET_CHROMIUM = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
_QUIET_FIREFOX = {"network.dns.disabled": True, "network.captive-portal-service.enabled": False}


def _program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    assert found, f"{names[0]} is not on PATH"
    return found


def launch_chromium(playwright):
    program = _program("chromium", "chromium-browser", "google-chrome")
    return playwright.chromium.launch(executable_path=program, args=_QUIET_CHROMIUM)


def launch_firefox(playwright):
    """This channel drives a stock Firefox, by WebDriver BiDi."""
    program = _program("firefox", "firefox-esr")
    return playwright.firefox.launch(channel="moz-firefox", executable_path=program, firefox_user_prefs=_QUIET_FIREFOX)


class Stage:
    """Each new job plays the present `script`: a string is a token, a float a pause, and an event itself."""

    def __init__(self, *api_options, **worker_options):
        self.script = [ANSWER]
        with ExitStack() as stack:
            self.redis = stack.enter_context(RedisServer())
            self.worker = stack.enter_context(self.another_worker("sapling", **worker_options))
            self.api = stack.enter_context(Api(self.redis.url, *api_options))
            self._stack = stack.pop_all()
        self.url = self.api.url

    def another_worker(self, name, card=None, **options):
        card = served().card.model_copy(update={"name": name, "context_limit": CONTEXT} | (card or {}))
        return FakeWorker(self.redis.url, FakeStepper(self._reply), card, **{"slots": 1} | options)

    def _reply(self, generation):
        thought = ["I think so.", "\n</think>\n\n"] if generation.reasoning else []
        return _play([*thought, *self.script], len(generation.prompt))

    @property
    def last_generation(self):
        return self.worker.stepper.started[-1][1]

    @property
    def last_prompt(self):
        return served().tokenizer.decode(self.last_generation.prompt)

    @property
    def last_job(self):
        return self.api.jobs()[0]["id"]

    def job(self, tenant="default", **fields):
        response = self.api.post("/v1/jobs", {"X-Tenant": tenant}, **{"prompt": "Hi", "model": "sapling"} | fields)
        assert response.is_success, response.text
        return response.json()["id"]

    def reset(self):
        self.script, self.worker.stepper.step_s = [ANSWER], 0
        self.worker.stepper.gate.set()
        for job in self.api.http.get("/v1/admin/jobs?status=active").json()["data"]:
            self.api.http.delete(f"/v1/admin/jobs/{job['id']}")

    @contextmanager
    def hung(self):
        """The API takes connections, and answers none."""
        self.api.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.api.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stack.__exit__(*error)


def hold(progress=None):
    """Until it is `set`, the job repeats `progress` or draws tokens without text, and so can be cancelled."""
    held = threading.Event()
    held.progress = progress
    return held


def _play(script, prompt_tokens):
    count = 0
    for step in script:
        if isinstance(step, threading.Event):
            while not step.wait(0.1):
                count += 1
                yield step.progress or Tokens(tokens=(1,), text="")
        elif isinstance(step, float):
            time.sleep(step)
        elif isinstance(step, Done | Failed):
            yield step
        else:
            count += 1
            yield Tokens(tokens=(1,), text=step)
    yield Done(reason="eos", prompt_tokens=prompt_tokens, completion_tokens=count, prompt_ms=10, predicted_ms=20)
