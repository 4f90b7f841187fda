from concurrent.futures import ThreadPoolExecutor

import pytest

from bench import model_files
from bench.servers import bonsaiq_server
from bench.speed.real_size import FLAGS, MEMORY_TARGET_BYTES, fullest_worker_bytes, worker_peak_bytes, worker_plan
from bonsaiq.worker.model.machine import usable_memory_bytes


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(usable_memory_bytes() < 10e9, reason="the 27B's shape needs 10 GB of memory")
def test_the_27b_shape_streams_two_chats_in_under_9_gb_and_needs_10_with_every_buffer_full():
    path = model_files.bonsai_full()
    assert round(path.stat().st_size / 1e9, 1) == 7.2
    plan = worker_plan(path)
    request = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "seed": 1, "ignore_eos": True}

    with bonsaiq_server(path, *FLAGS) as server, ThreadPoolExecutor(2) as clients:
        fullest_bytes = fullest_worker_bytes(server, plan)
        streams = list(clients.map(server.stream, ["/v1/chat/completions"] * 2, [request] * 2))
        peak_bytes = worker_peak_bytes(server)

    first, second = ([event["choices"][0] for _, event in stream.events] for stream in streams)
    assert first == second
    assert sum(bool(choice["delta"].get("content") or choice["delta"].get("reasoning_content")) for choice in first) > 1
    assert first[-1]["finish_reason"] == "length"
    assert path.stat().st_size < peak_bytes < MEMORY_TARGET_BYTES
    # Two slots, three parking places, their checkpoints and the store's buffers, all full: the figure in the manual.
    assert fullest_bytes == pytest.approx(10e9, rel=0.01)
    # The plan, by which a start is refused, must cover that.
    assert fullest_bytes <= plan.total_bytes
