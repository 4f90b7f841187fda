"""Runners that come and go over one store, each with an empty memory tier."""

import contextlib
from pathlib import Path

from bonsaiq.models.load import load_model
from bonsaiq.worker.cache.store.health import Health
from bonsaiq.worker.cache.store.objects import Folder
from bonsaiq.worker.cache.store.store import Store
from bonsaiq.worker.generate.runner import Runner
from bonsaiq.worker.model.loading import load
from tests.support.paths import SAPLING
from tests.support.random_models import llama, write_random_gguf
from tests.support.runner import Driver, generation
from tests.worker.cache.conversations import header, message, prose


def load_kind(name, folder, **sizes):
    """`name` is such as "hybrid q8"."""
    kind, kv_type = name.split()
    path = SAPLING if kind == "hybrid" else write_random_gguf(folder / "m.gguf", llama(), "Q8_0", context=4400)
    sizes = {"slots": 2, "parking_places": 1, "ctx_size": 4400, "checkpoints": 4, "max_draft_rows": 3} | sizes
    return contextlib.closing(load(load_model(str(path)), threads=1, kv_type=kv_type, **sizes))


def chat(loaded, length, question="What is the capital of Peru?", seed=0):
    tokenizer = loaded.tokenizer
    system = message(tokenizer, "system", prose(tokenizer, length, seed))
    return system + message(tokenizer, "user", question) + header(tokenizer)


def request(prompt, **fields):
    return generation(prompt, **{"max_tokens": 20, "top_logprobs": 3, "seed": 5, **fields})


class StoreDriver(Driver):
    def __init__(self, runner, store):
        super().__init__(runner)
        self.store, self.health = store, store.health

    def computed(self, prompt, tenant="tenant", **fields):
        """How many prompt tokens a request computed. Its reply must be a cold run's."""
        self.last = log = self.run(request(prompt, **fields), tenant=tenant)
        assert self.runner.write_out(60)
        assert log.drawn and log.reply == self.run(request(prompt, **fields | {"cache_prompt": False})).reply
        return len(prompt) - log[-1].cached_tokens


@contextlib.contextmanager
def worker(loaded, objects, *, secret="secret", identity="model", size=10**9, ttl_s=3600):
    """It ends as if killed: what it has not written by then is lost."""
    store = Store(Folder(objects) if isinstance(objects, Path) else objects, secret, Health(), size=size, ttl_s=ttl_s)
    with (
        contextlib.closing(store),
        contextlib.closing(Runner(loaded, fixed_drafts=True, store=store, identity=identity)) as runner,
    ):
        yield StoreDriver(runner, store)
        link, tier = runner.cache.store.link, runner.cache.tier
        assert link.reading_bytes == 0 or tier.running
        held = [page for entry in (*tier.running, *tier.cached) for page in entry.pages]
        assert tier.pages.owners == [held.count(page) for page in range(tier.pages.size)]


def computed(loaded, objects, prompt, **fields):
    """By a new worker."""
    with worker(loaded, objects) as driver:
        return driver.computed(prompt, **fields)


def files(folder, pattern="*"):
    return sorted(path for path in folder.rglob(pattern) if path.is_file())
