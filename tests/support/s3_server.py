"""A real S3 server, SeaweedFS, on loopback. `make test-s3` unpacks it into build/s3."""

import json
import signal
import tempfile
from pathlib import Path

import httpx
from obstore.store import S3Store

from tests.support.paths import ROOT
from tests.support.redis_server import free_port
from tests.support.service import Process

WEED = ROOT / "build/s3/bin/weed"
BUCKET = "prompts"


def aws_variables(endpoint, secret_key="secret-key"):
    return {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": "access-key", "AWS_SECRET_ACCESS_KEY": secret_key}


class S3Server(Process):
    """It has one bucket, and serves once the constructor returns."""

    def __init__(self, parent=None):
        self._data = tempfile.TemporaryDirectory(dir=parent)
        folder = Path(self._data.name)
        ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self.url = f"http://127.0.0.1:{ports['s3.port']}"
        self.variables = aws_variables(self.url)
        keys = {"accessKey": self.variables["AWS_ACCESS_KEY_ID"], "secretKey": self.variables["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "worker", "credentials": [keys], "actions": ["Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 20,
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        super().__init__("server", *(f"-{name}={value}" for name, value in flags.items()), command=[WEED])
        filer = f"http://127.0.0.1:{ports['filer.port']}/buckets/{BUCKET}"
        self.wait_until(lambda: _status("POST", f"{filer}/") == 201, "the bucket")
        self.wait_until(lambda: _status("PUT", f"{filer}/ready", content=bytes(10**5)) == 201, "a volume")
        self.wait_until(lambda: _status("GET", f"{self.url}/{BUCKET}") == 403, "the S3 port")
        # The first write sets off more volumes, and the next waits up to 20 s for them: longer than a stopping worker.
        config = {"access_key_id": keys["accessKey"], "secret_access_key": keys["secretKey"], "endpoint": self.url}
        S3Store(BUCKET, config=config, client_options={"allow_http": True, "timeout": "90s"}).put("ready", bytes(10**5))

    def freeze(self):
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def close(self):
        super().close()
        self._data.cleanup()


def _status(method, url, **keywords):
    try:
        return httpx.request(method, url, trust_env=False, **keywords).status_code
    except httpx.TransportError:
        return None
