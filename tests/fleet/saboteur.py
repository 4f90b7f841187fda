"""The faults of the chaos run."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path
from typing import NamedTuple

from bonsaiq.queue.keys import OWN_PREFIX
from tests.fleet.harness import LEASE_S
from tests.support.redis_server import wait_until


def store_folder():
    return Path(os.environ["BONSAIQ_DATA_DIR"], "prompts-v1")


class Line(NamedTuple):
    """A split prefill that is under way. Its workers are given by index."""

    owner: int
    partner: int


class Saboteur:
    def __init__(self, fleet, draw, workers):
        self.fleet, self.draw = fleet, draw
        # Each ends a fault that lasts a while.
        self.timers = []
        self._numbers = itertools.count()
        self.workers = [worker.ready() for worker in [self._start_worker() for _ in range(workers)]]

    def _start_worker(self):
        """Each reaches Redis by a link of its own, which can be taken away."""
        link = self.fleet.redis.folder / f"link{next(self._numbers)}"
        link.symlink_to("redis.sock")
        url = f"unix://{link}?client_name={link.name}"
        worker = self.fleet.start_worker("--redis-url", url, step_s=0.02, layer_s=0.02)
        worker.link = link
        return worker

    def _later(self, leases, action, *arguments):
        self.timers.append(threading.Timer(leases * LEASE_S, action, arguments))
        self.timers[-1].start()

    def _busy_worker(self):
        """The index of one that is in mid-reply, if one soon is."""

        def in_mid_reply():
            client = self.fleet.redis.client
            for key in client.keys("*:held:*"):
                for job_id in client.hkeys(key):
                    tokens, prompt, need = client.hmget(b"rq:job:" + job_id, "tokens", "prompt_tokens", "context")
                    if 0 < int(tokens or 0) < int(need) - int(prompt) - 10:
                        return [index for index, worker in enumerate(self.workers) if worker.name in key.decode()]
            return None

        try:
            return wait_until(in_mid_reply, timeout_s=2 * LEASE_S)[0]
        except TimeoutError:
            return 0

    def wait_until_all_are_idle(self):
        def offering():
            client = self.fleet.redis.client
            return {name.decode() for key in client.keys(f"{OWN_PREFIX}helpers:*") for name in client.hkeys(key)}

        for timer in self.timers:
            timer.join()
        try:
            wait_until(lambda: offering() == {worker.name for worker in self.workers})
        except TimeoutError:
            logs = "\n".join(worker.log for worker in self.workers)
            raise AssertionError(f"only {offering()} are idle:\n{logs}") from None

    def line_of(self, job_id, tenant):
        """Once rows have come back from the partners. None if the prompt was read without any."""
        names = [worker.name for worker in self.workers]

        def shared_or_read():
            job = self.fleet.job(job_id, tenant)
            return job["progress"] and (job["progress"]["workers"] > 1 or job["usage"]["completion_tokens"]) and job

        owner = wait_until(shared_or_read, "the prompt to be read", every_s=0.03)["worker"]
        partners = sorted(self.fleet.redis.client.smembers(f"{OWN_PREFIX}partners:{owner}"))
        return Line(names.index(owner), names.index(partners[-1].decode())) if partners else None

    def kill(self, index, signum=signal.SIGKILL):
        self.workers[index].signal(signum)
        self.workers[index] = self._start_worker().ready()

    def drain(self, index):
        worker = self.workers[index]
        self.kill(index, signal.SIGTERM)
        assert worker.wait() == 0

    def freeze(self, index, leases=2.5):
        self.workers[index].signal(signal.SIGSTOP)
        self._later(leases, self.workers[index].signal, signal.SIGCONT)

    def cut_off(self, index):
        link, client = self.workers[index].link, self.fleet.redis.client
        link.unlink()
        connections = [connection["id"] for connection in client.client_list() if connection["name"] == link.name]
        assert sum(client.client_kill_filter(_id=number) for number in connections)
        self._later(1.2, link.symlink_to, "redis.sock")

    def kill_worker(self):
        self.kill(self._busy_worker())

    def freeze_worker(self):
        self.freeze(self._busy_worker(), self.draw.choice([0.3, 1.2, 2.5]))

    def fill_redis(self):
        client = self.fleet.redis.client
        client.config_set("maxmemory", 1)
        time.sleep(LEASE_S / 2)
        client.config_set("maxmemory", 0)

    def restart_api(self):
        index = self.draw.randrange(len(self.fleet.apis))
        self.fleet.apis[index].signal(signal.SIGKILL)
        self.fleet.apis[index].wait()
        self.fleet.apis[index] = self.fleet.start_api(self.fleet.ports[index])
        self.fleet.apis[index].wait_for_log("Listening")

    def drop_connections(self):
        self.fleet.redis.drop_connections()

    def restart_redis(self):
        self.fleet.redis.restart()

    def harm_store(self):
        """Cuts, alters or deletes a part of its objects, or now and then deletes it whole."""
        store = store_folder()
        if self.draw.random() < 0.02:
            shutil.rmtree(store, ignore_errors=True)
        pick = random.Random(self.draw.random())
        for path in [Path(folder, name) for folder, _, names in os.walk(store) for name in names]:
            with contextlib.suppress(FileNotFoundError):
                data = path.read_bytes()
                if (harm := pick.random()) < 0.01:
                    path.unlink()
                elif harm < 0.2:
                    path.write_bytes(data[:-1] if harm < 0.1 else data[::-1])
