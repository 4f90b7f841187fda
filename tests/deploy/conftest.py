import functools
import os

import pytest
import yaml

from tests.deploy.tools import KUBERNETES, copy_checkout, run

# Each Python names the compiler in its own way, and ccache would then build the kernels once for each.
os.environ.setdefault("CC", "gcc")


class Checkout:
    """A fresh clone in which the operator has made the secrets."""

    def __init__(self, folder):
        self.folder = copy_checkout(folder)
        self.key = run(folder / "deploy/secrets/make").strip()
        self.secrets = folder / "deploy/secrets/private"
        self.metrics_key = (self.secrets / "metrics-key").read_text()
        self.render = functools.cache(self._render)

    def _render(self, name):
        return list(yaml.safe_load_all(run(KUBERNETES / "kustomize", "build", self.folder / "k8s" / name)))


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    return Checkout(tmp_path_factory.mktemp("checkout"))
