import subprocess
import sys
from dataclasses import replace

import pytest

from bonsaiq.models.load import load_model
from bonsaiq.protocol.errors import ModelError
from bonsaiq.worker.model import machine, memory_plan
from bonsaiq.worker.model.loading import load
from bonsaiq.worker.model.memory_plan import plan_memory
from tests.support.bonsai_shape import bonsai_architecture
from tests.support.paths import SAPLING
from tests.support.random_models import llama

SAPLING_MODEL = load_model(str(SAPLING))
LARGE = replace(
    SAPLING_MODEL,
    architecture=llama(80, width=8192, heads=64, kv_heads=64, head_size=128),
    hadamard=None,
    tensors={},
    card=SAPLING_MODEL.card.model_copy(update={"trained_context": 131072}),
)
ONE_SLOT = {"slots": 1, "parking_places": 0, "threads": 1, "kv_type": "f16"}


@pytest.fixture
def with_memory(monkeypatch):
    return lambda size: monkeypatch.setattr(memory_plan, "usable_memory_bytes", lambda: size)


def test_kv_past_32_bits_is_planned_exactly():
    assert plan_memory(LARGE, ctx_size=2048, **ONE_SLOT).kv_bytes == 5_368_709_120


def test_a_context_that_cannot_fit_is_refused_with_both_numbers(with_memory):
    with_memory(4_000_000_000)
    needed = plan_memory(LARGE, ctx_size=2048, **ONE_SLOT).total_bytes
    with pytest.raises(ModelError, match=f"needs {needed:,} bytes of memory, but 4,000,000,000 are available"):
        load(LARGE, ctx_size=2048, **ONE_SLOT)
    with pytest.raises(ModelError, match="are available"):
        load(LARGE, ctx_size=10**30, **ONE_SLOT)


def test_the_default_context_is_the_largest_that_fits(with_memory):
    with_memory(16 * 2**30)
    plan = plan_memory(LARGE, ctx_size=None, **ONE_SLOT)
    assert plan.fits and not plan_memory(LARGE, ctx_size=plan.ctx_size + 1, **ONE_SLOT).fits
    assert plan_memory(LARGE, ctx_size=None, share=0.5, **ONE_SLOT).ctx_size < plan.ctx_size / 2
    with_memory(2**40)
    assert plan_memory(LARGE, ctx_size=None, **ONE_SLOT).ctx_size == 32768
    assert plan_memory(SAPLING_MODEL, ctx_size=None, **ONE_SLOT).ctx_size == 8192


def test_each_job_may_need_a_samplers_scratch():
    wide = replace(LARGE, architecture=llama(vocab_size=250_000))
    one, many = (plan_memory(wide, ctx_size=64, **ONE_SLOT | {"parking_places": places}) for places in (0, 100))
    assert (many.total_bytes - many.kv_bytes) - (one.total_bytes - one.kv_bytes) == 700_000_000


def test_default_checkpoints_never_make_a_plan_too_large(with_memory):
    bare = plan_memory(SAPLING_MODEL, ctx_size=512, checkpoints=0, **ONE_SLOT)
    with_memory(bare.total_bytes + 3 * bare.sizes.state_bytes + 1)
    plan = plan_memory(SAPLING_MODEL, ctx_size=512, **ONE_SLOT)
    assert plan.fits and plan.checkpoints == 3


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({"proc/self/cgroup": "0::/pod/app", "pod/cpu.max": "350000 100000", "pod/app/memory.max": "4096"}, 3, 4096),
        ({"proc/self/cgroup": "0::/pod/app", "pod/app/cpu.max": "max 100000", "memory.max": "8192"}, 4, 8192),
        ({"proc/self/cgroup": "0::/", "cpu.max": "50000 100000", "memory.max": "512"}, 1, 512),
        (
            {
                "proc/self/cgroup": "4:memory:/box\n3:cpu,cpuacct:/box",
                "cpu/cpu.cfs_quota_us": "200000",
                "cpu/cpu.cfs_period_us": "100000",
                "cpu/box/cpu.cfs_quota_us": "-1",
                "cpu/box/cpu.cfs_period_us": "100000",
                "memory/box/memory.limit_in_bytes": "1024",
            },
            2,
            1024,
        ),
    ],
)
def test_cgroup_limits_and_physical_cores(tmp_path, monkeypatch, files, cores, memory):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    paths = {name if name.startswith("proc") else f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    paths |= {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    for name, text in paths.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (machine.usable_cores(tmp_path), machine.usable_memory_bytes(tmp_path)) == (cores, memory)


def test_inspect_shows_the_model_and_its_plan():
    def inspect(*flags):
        command = [sys.executable, "-m", "bonsaiq.cli", "inspect", SAPLING, *flags]
        return " ".join(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())

    shown = inspect("--ctx-size", "1024", "--kv-type", "f16", "--parking-places", "0", "--draft", "0")
    assert "1 attention, 3 DeltaNet" in shown and "It fits." in shown
    assert f"2 x 1,024 tokens {2 * 1024 * 2 * 2 * 64 * 2:,}" in shown
    assert "does not fit here: use --ctx-size" in inspect("--ctx-size", "10000000000")


def test_each_slot_has_a_checkpoint_however_large_a_state_and_short_the_context(with_memory):
    with_memory(2**36)
    shape = replace(LARGE, architecture=bonsai_architecture())
    options = ONE_SLOT | {"slots": 2, "ctx_size": 4096}
    plan = plan_memory(shape, **options)
    assert plan.sizes.state_bytes > memory_plan.CHEAP_CHECKPOINT_BYTES and plan.checkpoints == 2
    assert plan_memory(shape, stores=True, **options).total_bytes - plan.total_bytes == plan.sizes.state_bytes + 2**27


@pytest.mark.parametrize("ctx_size", [None, 2048])
def test_only_a_store_that_was_asked_for_takes_memory_from_the_context(with_memory, ctx_size):
    with_memory(plan_memory(LARGE, ctx_size=2048, **ONE_SLOT).total_bytes)
    without, default, named = (
        plan_memory(LARGE, ctx_size=ctx_size, **ONE_SLOT, stores=stores) for stores in (False, None, True)
    )
    assert default == without and default.fits and default.ctx_size == 2048 and not default.stores
    assert named.stores and (named.ctx_size < 2048 or not named.fits)
    with_memory(10**12)
    assert plan_memory(LARGE, ctx_size=ctx_size, **ONE_SLOT, stores=None).stores
