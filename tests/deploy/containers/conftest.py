import contextlib

import pytest

from tests.deploy.containers import engine, sandbox
from tests.deploy.containers.cluster import Cluster
from tests.deploy.containers.compose import Compose
from tests.deploy.containers.fleet import ENCODER, VERSIONS
from tests.support.encoders import write_encoder
from tests.support.mock_hub import MockHub
from tests.support.random_models import qwen35, write_random_gguf


@pytest.fixture(scope="session")
def image(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    with engine.own_engine(folder) if sandbox.IS_INSIDE else engine.users_engine():
        engine.build_images(checkout.folder, folder)
        yield engine.IMAGE


@pytest.fixture(scope="session")
def hub(image, tmp_path_factory):
    """It has two versions of one model, and an encoder. Random weights show any fault of a replay."""
    path = tmp_path_factory.mktemp("hub") / "model-Q8_0.gguf"
    with MockHub(engine.address_of_this_machine()) as hub:
        for index, version in enumerate(VERSIONS):
            write_random_gguf(path, qwen35(width=512, ffn_width=2048 + 256 * index), "Q8_0", context=4096)
            hub.repos[version] = {path.name: path.read_bytes()}
        encoder = write_encoder(path.parent, "bert")
        files = (file for file in encoder.rglob("*") if file.is_file())
        hub.repos[ENCODER] = {str(file.relative_to(encoder)): file.read_bytes() for file in files}
        yield hub


@pytest.fixture(scope="module", params=[Compose, Cluster], ids=["compose", "cluster"])
def fleet(request, checkout, hub, tmp_path_factory):
    if request.param is Cluster and not sandbox.IS_INSIDE:
        pytest.skip("a kubelet runs only in the sandbox")
    with contextlib.ExitStack() as stack:
        yield request.param(stack, checkout, hub, tmp_path_factory.mktemp("fleet"))
