"""What one worker has read, the next need not, and no bit of a reply changes."""

import struct
from concurrent.futures import wait
from dataclasses import replace

import pytest

from bonsaiq.models.load import load_model
from bonsaiq.native.engine import PAGE_TOKENS, instruction_sets
from bonsaiq.worker.cache.entry import Entry
from bonsaiq.worker.cache.store import layout, link
from bonsaiq.worker.cache.store.recording import PROGRESS_TOKENS
from bonsaiq.worker.model.loading import build_engine
from tests.support.paths import SAPLING
from tests.support.redis_server import wait_until
from tests.worker.cache.conversations import header, message, prose
from tests.worker.cache.store.workers import chat, computed, files, load_kind, request, worker


@pytest.mark.parametrize("kind", ["hybrid q8", "hybrid f16", "dense q8", "dense f16"])
def test_a_prompt_its_next_turn_and_another_question_outlive_their_worker(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_PART_BYTES", 1)  # a part for each layer, as on a large model
    with load_kind(kind, tmp_path) as loaded:
        tokenizer, prompt = loaded.tokenizer, chat(loaded, 900)
        with worker(loaded, tmp_path) as first:
            assert first.computed(prompt) == len(prompt)
        with worker(loaded, tmp_path) as second:
            assert second.computed(prompt) <= len(header(tokenizer))
            # The MTP head's cache came along, or it would guess otherwise.
            drafts = [
                (driver.last[-1].draft_tokens, driver.last[-1].accepted_draft_tokens) for driver in (first, second)
            ]
            assert drafts[0] == drafts[1]
            assert not second.health.faults
        more = message(tokenizer, "user", "And of Norway?") + header(tokenizer)
        assert computed(loaded, tmp_path, prompt + first.last.tokens + more) == 1 + len(more)
        other = chat(loaded, 900, "Tell a story.")
        assert computed(loaded, tmp_path, other) <= len(message(tokenizer, "user", "Tell a story.") + header(tokenizer))


def test_another_instruction_set_goes_on_from_4000_stored_tokens(tmp_path):
    with load_kind("hybrid q8", tmp_path) as loaded:
        prompt = chat(loaded, 4000)
        with worker(loaded, tmp_path) as first:
            first.computed(prompt)
        for name in instruction_sets()[1:]:
            with build_engine(load_model(str(SAPLING)), loaded.plan.capacity, name) as engine:  # noqa: SIM117
                with worker(replace(loaded, engine=engine), tmp_path) as other:
                    log = other.run(request(prompt))
            assert log.reply == first.last.reply and len(prompt) - log[-1].cached_tokens <= 64


@pytest.mark.parametrize("length", [PAGE_TOKENS + 1, 2 * PAGE_TOKENS, 2 * PAGE_TOKENS + 1, 2 * PAGE_TOKENS + 2])
def test_an_entry_may_end_anywhere_in_a_page(loaded, tmp_path, length):
    prompt = prose(loaded.tokenizer, length, 1)
    assert [computed(loaded, tmp_path, prompt) for _ in range(2)] == [length, 1]


def test_another_tenant_secret_or_model_finds_nothing(loaded, tmp_path):
    prompt = chat(loaded, 200)
    computed(loaded, tmp_path, prompt)
    assert computed(loaded, tmp_path, prompt, tenant="tenant.child") == len(prompt)
    for other in ({"secret": "other"}, {"identity": "other"}):
        with worker(loaded, tmp_path, **other) as driver:
            assert driver.computed(prompt) == len(prompt) and not driver.health.faults


def test_cache_prompt_false_neither_writes_nor_reads(loaded, tmp_path):
    prompt = chat(loaded, 200)
    computed(loaded, tmp_path, prompt, cache_prompt=False)
    assert not files(tmp_path)
    computed(loaded, tmp_path, prompt)
    assert computed(loaded, tmp_path, prompt, cache_prompt=False) == len(prompt)


def test_the_files_hold_no_token_text_or_cell(loaded, tmp_path):
    prompt = chat(loaded, 200)
    with worker(loaded, tmp_path) as driver:
        driver.computed(prompt)
        (entry,) = driver.runner.cache.tier.cached
        cells = loaded.engine.export_page(entry.pages[0], loaded.engine.all_layers)
    stored = b"".join(bytes(path.relative_to(tmp_path)) + path.read_bytes() for path in files(tmp_path))
    assert len(stored) > 3 * len(cells)
    runs = [
        struct.pack(f"{form[0]}4{form[1]}", *prompt[at : at + 4])
        for form in ("<H", "<I", "<Q", ">H", ">I")
        for at in range(200)
    ]
    assert not [secret for secret in (*runs, cells[:16], b"capital", b"tenant", b"secret") if secret in stored]


def test_moved_cells_are_never_stored(loaded, tmp_path):
    tokenizer = loaded.tokenizer
    start, old, new, rest = (message(tokenizer, "user", prose(tokenizer, size, size)) for size in (300, 90, 70, 500))
    edited = start + new + rest + header(tokenizer)
    with worker(loaded, tmp_path) as driver:
        driver.computed(start + old + rest + header(tokenizer))
        assert driver.run(request(edited, suffix_reuse=True))[-1].moved_tokens > 300
        assert driver.runner.write_out(60)
    assert len(rest) - 64 <= computed(loaded, tmp_path, edited) <= len(edited) - len(start)


def test_a_prefix_in_memory_is_joined_to_its_rest_from_the_store(loaded, tmp_path):
    short = chat(loaded, 500)
    long = short + message(loaded.tokenizer, "user", prose(loaded.tokenizer, 300, 2)) + header(loaded.tokenizer)
    computed(loaded, tmp_path, long)
    with worker(loaded, tmp_path) as driver:
        driver.computed(short)
        before = driver.health.totals["read_bytes"]
        assert driver.computed(long) <= 16
        assert driver.health.totals["read_bytes"] - before <= driver.runner.cache.store.link.layout.size(6)
        stats = driver.runner.cache.tier.stats
        assert stats.memory_hit_tokens >= 500 and stats.fetched_tokens >= 800


def test_jobs_that_arrive_together_fetch_once(loaded, tmp_path):
    prompt = chat(loaded, 500)
    with worker(loaded, tmp_path) as first:
        first.computed(prompt)
    with worker(loaded, tmp_path) as driver:
        logs = [driver.start(name, request(prompt)) for name in "ab"]
        driver.finish(*logs)
        assert all(log.reply == first.last.reply and log[-1].cached_tokens > 500 for log in logs)
        assert driver.runner.cache.tier.stats.fetched_tokens < len(prompt)


def test_what_only_memory_has_is_stored_again_when_it_is_used(loaded, tmp_path):
    prompt = chat(loaded, 300)
    with worker(loaded, tmp_path) as driver:
        driver.computed(prompt)
        for path in files(tmp_path):
            path.unlink()
        assert driver.computed(prompt) <= 16
    assert computed(loaded, tmp_path, prompt) <= 16


@pytest.mark.parametrize("drained", [False, True], ids=["killed", "drained"])
def test_a_successor_goes_on_from_near_where_a_prefill_stopped(loaded, tmp_path, drained):
    prompt = prose(loaded.tokenizer, 1900, 3)
    with worker(loaded, tmp_path) as driver:
        log = driver.start("job", request(prompt))
        while not log or log[-1].processed < 0.7 * len(prompt):
            assert driver.runner.write_out(60)  # a real model's step gives the store this time
            driver.step()
        if drained:
            assert driver.runner.write_out(60, stopping=True)
    again = computed(loaded, tmp_path, prompt) - (len(prompt) - log[-1].processed)
    assert again == 0 if drained else again <= PROGRESS_TOKENS + loaded.plan.max_rows < 1100


def test_a_drained_reply_goes_on_without_reading_anything_again(loaded, tmp_path):
    job = request(chat(loaded, 200), max_tokens=60, ignore_eos=True)
    with worker(loaded, tmp_path) as driver:
        log = driver.start("job", job)
        while len(log.tokens) < 20:
            assert not log.ended
            driver.step()
        assert driver.runner.write_out(60, stopping=True)
        history = log.drawn
        driver.finish(log)
    with worker(loaded, tmp_path) as successor:
        resumed = successor.start("job", job, history)
        prefilled = 0
        while not resumed.ended:
            prefilled += sum(update.prefilled for update in successor.step())
    assert prefilled == 1 and resumed.reply == log.reply


def test_a_worker_with_no_room_for_checkpoints_still_stores(tmp_path):
    with load_kind("hybrid q8", tmp_path, slots=1, parking_places=0, checkpoints=0) as loaded:
        prompt = chat(loaded, 300)
        assert [computed(loaded, tmp_path, prompt) <= 16 for _ in range(2)] == [False, True]


def test_short_requests_states_wait_until_steps_have_paid_for_them_or_none_come(tmp_path, monkeypatch):
    def states_once_settled():
        wait_until(lambda: cache.prepare([]) or not cache.store.is_writing)
        return len(files(tmp_path, "*.state-1-*"))

    with load_kind("hybrid q8", tmp_path, checkpoints=12) as loaded:
        prompts = [chat(loaded, 100, seed=seed) for seed in range(3)]
        with worker(loaded, tmp_path) as driver:
            cache = driver.runner.cache
            monkeypatch.setattr(link, "_WRITTEN_BYTES_PER_S", 1)
            for prompt in prompts:
                driver.run(request(prompt))
            assert states_once_settled() == 0 and files(tmp_path, "*.kv")
            cache.note_step(1, 1.5 * loaded.plan.sizes.state_bytes / link._STATE_SHARE)
            assert states_once_settled() == 1
            assert driver.runner.write_out(60)
        assert all(computed(loaded, tmp_path, prompt) <= 16 for prompt in prompts)


def test_a_long_prefills_states_never_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_WRITTEN_BYTES_PER_S", 1)
    with load_kind("hybrid q8", tmp_path) as loaded:
        prompt = chat(loaded, 100) + prose(loaded.tokenizer, 3500, 3)
        with worker(loaded, tmp_path) as driver:
            cache, log = driver.runner.cache, driver.start("job", request(prompt))
            while not log or log[-1].processed < 3300:
                driver.step()
                wait_until(lambda: cache.prepare([driver.runner._jobs["job"].cache]) or not cache.store.is_writing)
        assert computed(loaded, tmp_path, prompt) - (len(prompt) - log[-1].processed) <= PROGRESS_TOKENS


def test_a_neighbours_state_that_is_written_by_now_does_not_cost_a_prefill_its_own(tmp_path):
    with load_kind("hybrid q8", tmp_path) as loaded:
        prompt = prose(loaded.tokenizer, 1500, 3)
        with worker(loaded, tmp_path) as driver:
            cache, log = driver.runner.cache, driver.start("job", request(prompt))
            cache.store.link.window_bytes = 4 * loaded.plan.sizes.page_bytes  # so that one state fits, as on the 27B
            while not log or log[-1].processed < PROGRESS_TOKENS:
                assert driver.runner.write_out(60)
                driver.step()
            neighbour = cache.store.record(Entry("tenant", [1] * 64, 64), 0, set())
            neighbour._write(64, [("kv", bytes(cache.store.link.layout.size(4)))])
            wait(neighbour.awaited)
            driver.step()
            assert driver.runner.write_out(60)
        assert computed(loaded, tmp_path, prompt) == len(prompt) - PROGRESS_TOKENS
