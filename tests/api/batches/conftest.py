import openai
import pytest

from bonsaiq.api.access.config_file import hash_key
from tests.api.harness import Api, scripted_worker
from tests.support.redis_server import RedisServer

KEYS = {"ann": "", "bob": "", "tight": "", "gone": "", "root": "admin = true", "web": "front_end = true"}


class Team:
    """An API with a key for each of `KEYS`, which is also its tenant's name."""

    def __init__(self, redis, worker, api, config):
        self.redis, self.worker, self.api, self.config = redis, worker, api, config

    def client(self, key):
        http_client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.api.url}/v1", api_key=key, max_retries=0, http_client=http_client)


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    config = tmp_path_factory.mktemp("team") / "team.toml"
    keys = (f'[[keys]]\nsha256 = "{hash_key(name)}"\ntenant = "{name}"\n{more}\n' for name, more in KEYS.items())
    config.write_text("tenants.tight = { max_queued = 8 }\n" + "".join(keys))
    with (
        RedisServer() as redis,
        scripted_worker(redis.url) as worker,
        Api(redis.url, "--config", config, "--file-space", 2) as api,
    ):
        yield Team(redis, worker, api, config)
