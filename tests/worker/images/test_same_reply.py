"""The promise across an image: however its tower's work and its rows are cut, shared or kept, the reply is the same."""

import contextlib
import functools
from dataclasses import replace

import numpy as np
import pytest

from bonsaiq.models.load import load_model
from bonsaiq.native.engine import instruction_sets
from bonsaiq.protocol.events import Failed
from bonsaiq.protocol.images import Tile
from bonsaiq.worker.cache.store.health import Health
from bonsaiq.worker.cache.store.objects import Folder
from bonsaiq.worker.cache.store.store import Store
from bonsaiq.worker.generate.runner import Runner
from bonsaiq.worker.generate.scheduler import Scheduler
from bonsaiq.worker.images import encoding, prompt
from bonsaiq.worker.split import splitter
from tests.support.engines import random_tokens
from tests.support.paths import DATA
from tests.support.pictures import noise
from tests.support.random_models import llama, qwen35, write_random_gguf
from tests.support.redis_server import redis_server  # noqa: F401
from tests.support.runner import Driver, generation
from tests.worker.split.crowd import LAYER_S, Crowd, always_lend_the_ffn, open_model

# A hybrid with an MTP head under Qwen3.5's tower, and plain attention under Qwen3-VL's, which has deepstack.
SHAPES = {
    "qwen35": qwen35(8, width=32, ffn_width=64, draft_head=True),
    "qwen3vl": llama(7, name="qwen3", width=32, ffn_width=64, qk_norm=True, rope_adjacent=False),
}
PAD = 262


def tile(rows, columns, seed):
    return Tile.of(np.asarray(noise(8 * columns, 8 * rows, seed)), 8)


WIDE, TALL, OTHER_TALL = tile(7, 15, 1), tile(13, 6, 2), tile(13, 6, 3)


def request(*pieces, **fields):
    """Of tiles, and counts of text tokens."""
    tokens, tiles = [], []
    for piece in pieces:
        if isinstance(piece, Tile):
            tiles.append(piece.model_copy(update={"at": len(tokens)}))
        tokens += [PAD] * piece.tokens if isinstance(piece, Tile) else random_tokens(piece, len(tokens))
    options = {"max_tokens": 16, "top_logprobs": 4, "seed": 3, "ignore_eos": True}
    return generation(tokens, tiles=tiles, **options | fields)


CHAT = (9, WIDE, 5, TALL, 11)


@pytest.fixture(scope="module", params=SHAPES)
def model(request, tmp_path_factory):
    seeing = load_model(str(DATA / f"towers/{request.param}.gguf"))
    blind = load_model(str(write_random_gguf(tmp_path_factory.mktemp("m") / "m.gguf", SHAPES[request.param], "Q8_0")))
    return replace(blind, tower=seeing.tower, card=blind.card.model_copy(update={"images": seeing.card.images}))


@contextlib.contextmanager
def driving(model, store=None, **options):
    with (
        contextlib.closing(open_model(model, **{"max_draft_rows": 0} | options)) as loaded,
        contextlib.closing(Runner(loaded, fixed_drafts=True, store=store, identity="model")) as runner,
    ):
        yield Driver(runner)


@pytest.fixture(scope="module")
def alone(model):
    with driving(model) as driver:
        run = functools.cache(lambda *pieces, **fields: driver.run(request(*pieces, cache_prompt=False, **fields)))
        run(*CHAT)
        yield run


@pytest.fixture
def encoded(monkeypatch):
    """The digests of the tiles that any tower has begun."""
    digests = []
    monkeypatch.setattr(
        prompt, "encode", lambda tower, tile: digests.append(tile.digest) or encoding.encode(tower, tile)
    )
    return digests


@pytest.fixture
def thin_slices(monkeypatch):
    monkeypatch.setattr(encoding, "SLICE_WORK", 1)


def test_pixels_and_their_grid_both_count(alone):
    lying = Tile.of(TALL.pixels(8).reshape(48, 104, 3), 8)
    replies = [alone(*CHAT[:3], last, 11).drawn[0] for last in (TALL, OTHER_TALL, lying)]
    assert replies[0] != replies[1] != replies[2] != replies[0]


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_threads_instruction_sets_and_slices(model, alone, instruction_set, thin_slices):
    threads = 1 + instruction_sets().index(instruction_set) % 3
    with driving(model, instruction_set=instruction_set, threads=threads) as driver:
        assert driver.run(request(*CHAT)).reply == alone(*CHAT).reply


@pytest.mark.parametrize("rows", [1, 7, 64])
def test_chunks_that_end_inside_an_image(model, alone, rows, monkeypatch, encoded):
    monkeypatch.setattr(Scheduler, "_allowance", lambda *_: rows)
    with driving(model) as driver:
        assert driver.run(request(*CHAT)).reply == alone(*CHAT).reply
    assert encoded == [WIDE.digest, TALL.digest]


def test_a_batch_shares_the_tower_and_a_stream_goes_on_beside_it(model, alone, thin_slices):
    with driving(model, slots=3) as driver:
        talk = driver.start("talk", request(8, max_tokens=1500))
        while not talk.tokens:
            driver.step()
        logs = [driver.start("a", request(*CHAT)), driver.start("b", request(3, OTHER_TALL, 2))]
        tower, drawn_beside_it = driver.runner.tower_turns, 0
        while not all(log.ended for log in logs):
            busy_s, drawn = tower.busy_s, len(talk.tokens)
            driver.step()
            drawn_beside_it += tower.busy_s > busy_s and len(talk.tokens) > drawn
    assert drawn_beside_it >= 2
    assert [log.reply for log in logs] == [alone(*CHAT).reply, alone(3, OTHER_TALL, 2).reply]
    assert talk.drawn[:16] == alone(8).drawn


@pytest.mark.parametrize("leave", ["park", "release"])
def test_a_job_may_leave_after_any_slice(model, alone, leave, thin_slices):
    body, other = (3, tile(5, 6, 4), 2), (2, tile(6, 5, 5), 3)
    with driving(model) as driver:
        for steps in range(1, 14):
            log = driver.start("a", request(*body, cache_prompt=False, max_tokens=2))
            for _ in range(steps):
                driver.step()
            assert not log.ended
            getattr(driver.runner, leave)("a")
            assert driver.run(request(*other, cache_prompt=False, max_tokens=2)).drawn == alone(*other).drawn[:2]
            if leave == "park":
                driver.runner.unpark("a")
                driver.finish(log)
                assert log.drawn == alone(*body).drawn[:2]


def test_a_later_turn_encodes_only_what_is_new(model, alone, encoded):
    turns = [CHAT, (*CHAT, 20), (*CHAT, 20, OTHER_TALL, 4), (*CHAT[:3], OTHER_TALL, 11)]
    expected = [alone(*turn).reply for turn in turns]
    encoded.clear()
    with driving(model) as driver:
        logs = [driver.run(request(*turn)) for turn in turns[:3]]
        assert encoded == [WIDE.digest, TALL.digest, OTHER_TALL.digest]
        # The same tokens as the first turn's, with other pixels.
        logs.append(driver.run(request(*turns[3])))
    assert [log.reply for log in logs] == expected
    assert logs[1][-1].cached_tokens > request(*CHAT).tiles[1].end
    assert logs[3][-1].cached_tokens <= request(*CHAT).tiles[1].at


def test_the_store_keeps_an_image_for_another_worker(model, alone, encoded, tmp_path):
    def run(*pieces):
        store = Store(Folder(tmp_path), "secret", Health(), size=10**9, ttl_s=3600)
        with contextlib.closing(store), driving(model, store) as driver:
            link = driver.runner.cache.store.link
            link.earn(1000)
            log = driver.run(request(*pieces))
            assert driver.runner.write_out(60)
            return log

    chat, changed = (400, WIDE, 700), (400, tile(7, 15, 9), 700)
    expected = [alone(*chat, 9).reply, alone(*changed).reply]
    encoded.clear()
    run(*chat)
    later = run(*chat, 9)
    assert later[-1].cached_tokens > 1000 and encoded == [WIDE.digest]
    other = run(*changed)
    assert other[-1].cached_tokens <= 400 and [later.reply, other.reply] == expected


def test_drafts_and_a_resumed_reply_keep_their_places(model, alone):
    fields = {"max_tokens": 60, "temperature": 0}
    expected = alone(*CHAT, **fields)
    with driving(model, max_draft_rows=3) as driver:
        log = driver.run(request(*CHAT, cache_prompt=False, **fields))
        assert log.reply == expected.reply and log[-1].draft_tokens > 0
        assert driver.run(request(*CHAT, **fields), expected.drawn[:9]).reply == expected.reply


@pytest.mark.parametrize("lends_ffn", [False, True])
def test_split_prefill_even_when_a_partner_leaves_an_image(model, alone, redis_server, monkeypatch, lends_ffn):  # noqa: F811
    """The partner that gets an FFN is so quick that this is the last layer's to which the tower adds."""
    if lends_ffn:
        always_lend_the_ffn(monkeypatch)
    for wait in ("_WAIT_S", "_GATHERING_S"):
        monkeypatch.setattr(splitter, wait, 0.0002)
    pieces = (40, tile(20, 22, 6), 5, TALL, 60)
    with Crowd(redis_server, model) as crowd:
        owner, partner = crowd.add(), crowd.add(layer_s=LAYER_S / (20 if lends_ffn else 1))
        log = crowd.run(request(*pieces, cache_prompt=False))
        assert (log[-1].prefill_workers, log.reply) == (2, alone(*pieces).reply)
        assert owner.runner.tower_turns.busy_s > 0 == partner.runner.tower_turns.busy_s

        job_id = crowd.submit(request(*pieces, cache_prompt=False))
        crowd.read_to(job_id, 60)
        assert partner.is_helping and crowd.last_event(job_id).processed < 480
        assert crowd.run(request(8), to=partner, tenant="other").reply == alone(8).reply
        assert crowd.finish(job_id).reply == alone(*pieces).reply


def test_text_keeps_its_bits_beside_a_tower(model, alone):
    with driving(replace(model, tower=None)) as driver:
        assert driver.run(request(90)).reply == alone(90).reply
        [failed] = driver.run(request(*CHAT))
    assert isinstance(failed, Failed) and "vision tower" in failed.message


def test_a_tile_that_cannot_be_read_fails_its_job_alone(model, alone):
    damaged = TALL.model_copy(update={"packed": OTHER_TALL.packed})
    with driving(model, slots=3) as driver:
        bodies = [request(2, damaged, 2), request(2, tile(33, 32, 1), 2), request(*CHAT)]
        driver.finish(*(logs := [driver.start(str(number), body) for number, body in enumerate(bodies)]))
    assert "is damaged" in logs[0][-1].message and "1056 tokens" in logs[1][-1].message
    assert logs[2].reply == alone(*CHAT).reply
