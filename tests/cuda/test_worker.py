"""A CUDA worker's start: what it refuses, in one line, and that it serves the CPU's replies."""

import os
import subprocess

import pytest

from bonsaiq.diagnostics.gpu_self_check import check_kernels
from bonsaiq.models.architecture import DeltaNet
from bonsaiq.models.load import load_model
from bonsaiq.native.engine import Capacity, measure
from bonsaiq.native.gpu import open_gpu
from bonsaiq.native.handle import NativeError, live_handles
from bonsaiq.protocol.errors import ModelError
from bonsaiq.worker.model.geometry import geometry_of
from bonsaiq.worker.model.loading import build_engine
from bonsaiq.worker.model.memory_plan import plan_memory
from tests.support.engines import open_engine, span_of
from tests.support.layer_zoo import DECODERS, ENCODER
from tests.support.paths import SAPLING
from tests.support.random_models import qwen35, write_random_gguf
from tests.support.service import BONSAIQ, Serve

SIZES = {"slots": 1, "parking_places": 0, "ctx_size": 64, "threads": 1, "kv_type": "q8", "device": "cuda"}
CHAT = {"messages": [{"role": "user", "content": "Count to 5."}], "max_tokens": 12, "seed": 3, "logprobs": True}


def refusal(*words, **environment):
    result = subprocess.run([*BONSAIQ, *map(str, words)], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("name", "cause"),
    [("no driver", "no NVIDIA driver"), ("no card", "finds no card"), ("old card", "compute capability 7.0")],
)
def test_no_usable_card_is_one_line(fault, name, cause):
    fault(name)
    assert cause in refusal("inspect", SAPLING, "--device", "cuda")


def test_serve_refuses_a_missing_library_before_it_looks_for_the_model(tmp_path):
    words = "serve", "--port", 0, "--model", tmp_path / "absent.gguf", "--device", "cuda"
    assert "absent.so: cannot open" in refusal(*words, BONSAIQ_CUDA_LIBRARY=str(tmp_path / "absent.so"))


def test_too_little_memory_is_refused_with_both_numbers(fault):
    fault("small card")
    with pytest.raises(ModelError, match=r"needs [\d,]+ bytes of GPU memory, but 67,108,864 are available"):
        plan_memory(load_model(str(SAPLING)), **SIZES).require_fit()


def test_a_failed_allocation_is_named_and_nothing_leaks():
    handles = live_handles()
    with pytest.raises(NativeError, match=r"cannot take \d+ bytes of GPU memory"):
        open_engine(SAPLING, device="cuda", pages=2**30)
    assert live_handles() == handles


def test_the_plan_covers_what_the_engine_takes(fault):
    model = load_model(str(SAPLING))
    plan = plan_memory(model, **SIZES, max_draft_rows=3)
    with build_engine(model, plan.capacity):
        free_bytes, total_bytes = open_gpu().memory()
    planned = plan.weight_bytes + plan.kv_bytes + plan.state_bytes + plan.sizes.scratch_bytes
    assert 0 <= total_bytes - free_bytes - planned < 2**16  # the sign vectors come out of the allowance


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [
        (DECODERS["shared expert"], "experts"),
        (DECODERS["convolutions"], "short convolutions"),
        (ENCODER, "attention that goes both ways"),
    ],
)
def test_arithmetic_without_a_kernel_is_refused_by_name(architecture, cause):
    with pytest.raises(NativeError, match=f"needs {cause}, which no GPU kernel runs"):
        measure(geometry_of(architecture), Capacity("q8", 1, 1, 1, device="cuda"))


def test_a_geometry_without_a_kernel_is_refused_by_name(tmp_path):
    delta_net = DeltaNet(key_heads=2, value_heads=4, head_size=96, conv_kernel=4)
    with pytest.raises(NativeError, match="DeltaNet head size is 96"):
        plan_memory(load_model(str(write_random_gguf(tmp_path / "m.gguf", qwen35(1, delta_net=delta_net)))), **SIZES)


@pytest.mark.parametrize(("name", "kernel"), [("dp4a", "q8 attention"), ("mma", "the Q8_0 product")])
def test_the_self_check_names_a_kernel_that_differs(fault, name, kernel):
    fault(name)
    with pytest.raises(NativeError, match=f"refusing to serve on the CPU shim: {kernel} differs"):
        check_kernels()


@pytest.mark.parametrize("logit_rows", [0, 1], ids=["launched", "recorded"])
def test_a_failed_launch_fails_its_step(fault, logit_rows):
    with open_engine(SAPLING, device="cuda") as engine:
        fault("launch")
        with pytest.raises(NativeError, match="the GPU failed: invalid configuration"):
            engine.step([span_of([1], 0, 1)._replace(logit_rows=logit_rows)])


def test_a_cuda_service_checks_its_kernels_and_gives_the_reply_of_a_cpu_service():
    replies = {}
    for device in "cpu", "cuda":
        with Serve("--device", device, "--ctx-size", 256, "--threads", 1) as service:
            replies[device] = service.http.post("/v1/chat/completions", json=CHAT).raise_for_status().json()["choices"]
            assert ("Every kernel on" in service.log) == (device == "cuda")
    assert replies["cuda"] == replies["cpu"] and replies["cpu"][0]["logprobs"]
