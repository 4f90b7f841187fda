import json
import os
import re
import subprocess

import pytest

from tests.support.paths import SAPLING
from tests.support.random_models import llama, write_random_gguf
from tests.support.service import BONSAIQ


def bench(*words, model=SAPLING, environment=None, **options):
    command = [*BONSAIQ, "bench", "--model", model, "--seconds", 0, *words]
    environment = os.environ | (environment or {})
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)


def test_the_table_has_each_rate_beside_its_limit_and_the_stages_that_the_model_has(tmp_path):
    done = bench("--threads", 2, "--depth", 1000, model=write_random_gguf(tmp_path / "[b]tiny.gguf", llama(), "Q8_0"))
    assert (done.returncode, done.stderr) == (0, "")
    assert "[b]tiny" in done.stdout
    assert "2 threads, q8 KV, 1,000 tokens deep" in done.stdout
    for label in ("Prefill, 128 tokens", "Decode, 1 stream", "Batched, 4 streams"):
        assert re.search(rf"{label} +[\d,.]+ +[\d,.]+ +\d+% +(memory|products) +1\b", done.stdout)
    assert re.search(r"Inputs +Products +Attention +Total", done.stdout)
    assert max(map(len, done.stdout.splitlines())) <= 80


def test_json_on_a_hybrid_model_follows_the_affinity_mask_and_the_instruction_set():
    def one_cpu():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    done = bench("--json", "--streams", 3, "--depth", 70, environment={"BONSAIQ_ISA": "scalar"}, preexec_fn=one_cpu)
    report = json.loads(done.stdout)
    assert (report["threads"], report["instruction_set"]) == (1, "scalar")
    shapes = [(rate["workload"], *rate["shape"].values()) for rate in report["rates"]]
    assert shapes == [("prefill", 1, 128, 70), ("decode", 1, 1, 70), ("batched", 3, 1, 70)]
    for rate in report["rates"]:
        step_s = rate["shape"]["sequences"] * rate["shape"]["tokens"] / rate["tokens_per_s"]
        assert all(rate["stage_s"].values())
        assert sum(rate["stage_s"].values()) <= step_s


@pytest.mark.parametrize(
    ("words", "options", "cause"),
    [
        ([], {"model": "absent.gguf"}, "absent.gguf"),
        (["--streams", 256, "--depth", 2**24], {}, "--streams 256 and --depth 16777216 needs"),
        ([], {"environment": {"BONSAIQ_ISA": "mmx"}}, "'mmx'"),
    ],
)
def test_what_cannot_run_is_one_line(words, options, cause):
    done = bench(*words, **options)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert cause in done.stderr
