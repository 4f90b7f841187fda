"""Whatever happens to a line, the reply is the undisturbed one, and nothing stays behind."""

import functools

import pytest

from bonsaiq.queue.scripts import run_script
from bonsaiq.worker.split.messages import Envelope, Page, State
from tests.worker.split.crowd import alone, freeze, kill, outcome, progress_of, request

BODY = request(1300)
every_model = pytest.mark.parametrize("crowd", ["dense", "hybrid"], indirect=True)


@functools.cache
def _undisturbed(key):
    return alone(_undisturbed.model, BODY).reply


def undisturbed(crowd):
    _undisturbed.model = crowd.model
    return _undisturbed(id(crowd.model))


def thaw_late(crowd, worker):
    freeze(crowd, worker)
    for other in crowd.workers * 10:
        other.turn()
    worker.slots.step()  # it has not heard yet, and sends what it was computing
    crowd.workers.append(worker)


def drain(crowd, worker):
    worker.member.register(draining=True)


def give_a_job(crowd, worker):
    crowd.submit(request(8, max_tokens=40), to=worker, tenant="other")
    assert not worker.is_helping


def cut_off(crowd, _):
    crowd.server.drop_connections()


def delete_the_part(crowd, _):
    crowd.server.client.delete(crowd.parts()[0])


def lose_a_page(crowd, worker):
    send, lost = worker.wire.send, []

    def leaky(to, message):
        if lost or not isinstance(Envelope.unpack(message).message, Page | State):
            send(to, message)
        else:
            lost.append(message)

    worker.wire.send = leaky


def send_nonsense(crowd, worker):
    crowd.workers[0].wire.send(worker.wire.address, b"nonsense")


FAULTS = [kill, freeze, thaw_late, drain, give_a_job, cut_off, delete_the_part, lose_a_page, send_nonsense]


@pytest.mark.parametrize(
    ("crowd", "partners", "position", "fault"),
    [
        *(("hybrid", 1 + number % 2, (1100, 300, 1000)[number % 3], fault) for number, fault in enumerate(FAULTS)),
        *(("dense", 1 + number % 2, 300, fault) for number, fault in enumerate([freeze, kill, lose_a_page])),
        *(
            pytest.param(model, 2 - number % 2, 700, fault, marks=pytest.mark.slow)
            for model in ("hybrid", "dense")
            for number, fault in enumerate(FAULTS)
        ),
    ],
    indirect=["crowd"],
)
def test_a_fault_of_a_partner_costs_only_time(crowd, partners, position, fault):
    owner, partner, *_ = [crowd.add() for _ in range(1 + partners)]
    job_id = crowd.submit(BODY)
    crowd.read_to(job_id, position)
    fault(crowd, partner)
    log = crowd.finish(job_id)
    assert owner.kit.counts.breaks >= 1 and log.reply == undisturbed(crowd)
    processed = [event.processed for event in progress_of(log)]
    assert processed == sorted(set(processed))
    crowd.until(lambda: not any(worker.slots.has_work for worker in crowd.workers))
    loads = run_script(crowd.server.client, "loads", cursors={"tenants": "0"})["tenants"]
    assert {tenant["name"]: tenant["prompt_tokens"] for tenant in loads}["tenant"] == len(BODY.prompt)
    crowd.assert_nothing_is_left()


def test_an_owner_that_loses_its_only_partner_computes_nothing_twice_but_the_last_layer(crowd):
    owner, partner = crowd.add(), crowd.add()
    engine, computed = owner.loaded.engine, []

    def counted(step, spans, layers):
        computed.extend((layer, spans[0].position) for layer in layers)
        return step(spans, layers)

    for name in ("step_to_vectors", "step_to_ffn"):
        setattr(engine, name, functools.partial(counted, getattr(engine, name)))
    job_id = crowd.submit(BODY)
    crowd.read_to(job_id, 900)
    kill(crowd, partner)
    assert crowd.finish(job_id).reply == undisturbed(crowd)
    assert len(computed) == len(set(computed)) and {layer for layer, _ in computed} == set(range(7))


def test_prompt_logprobs_outlive_a_partner(crowd):
    body = request(300, cache_prompt=False, prompt_logprobs=True)
    _, partner, _ = crowd.add(), crowd.add(), crowd.add()
    job_id = crowd.submit(body)
    crowd.read_to(job_id, 100)
    kill(crowd, partner)
    assert outcome(crowd.finish(job_id)) == outcome(alone(crowd.model, body))


@every_model
def test_a_killed_owners_job_is_shared_out_again(crowd):
    owner, *_ = crowd.add(), crowd.add(), crowd.add()
    job_id = crowd.submit(BODY)
    crowd.read_to(job_id, 300)
    kill(crowd, owner)
    assert not crowd.parts()
    log = crowd.finish(job_id)
    assert (log[-1].prefill_workers, log.reply) == (2, undisturbed(crowd))
    crowd.assert_nothing_is_left()


def test_a_canceled_job_frees_its_partners_and_leaves_a_sound_cache(crowd):
    crowd.add(), crowd.add()
    job_id = crowd.submit(BODY)
    crowd.read_to(job_id, 1100)
    run_script(crowd.server.client, "status", tenant="tenant", ids=[job_id], cancel=True)
    crowd.assert_nothing_is_left()
    log = crowd.run(BODY)
    assert (log[-1].cached_tokens, log.reply) == (1024, undisturbed(crowd))


def test_a_parked_job_frees_its_partners_and_calls_them_again(crowd):
    owner, partner = crowd.add(slots=1), crowd.add(ctx_size=1400)
    job_id = crowd.submit(BODY, priority="background")
    crowd.read_to(job_id, 1100)
    urgent = crowd.submit(request(8, max_tokens=1500), tenant="other")
    partner.turn()
    assert owner.slots.held[job_id].parked and not partner.is_helping and not crowd.parts()
    run_script(crowd.server.client, "status", tenant="other", ids=[urgent], cancel=True)
    helped = partner.kit.counts.helped_tokens
    assert crowd.finish(job_id).reply == undisturbed(crowd)
    assert partner.kit.counts.helped_tokens - helped == 1299 - 1024
    crowd.assert_nothing_is_left()


def test_a_line_runs_on_in_a_full_redis_and_none_begins_there(crowd):
    client = crowd.server.client
    owner, _ = crowd.add(), crowd.add()
    job_id = crowd.submit(BODY)
    crowd.read_to(job_id, 300)
    client.config_set("maxmemory", 1)
    assert crowd.finish(job_id).reply == undisturbed(crowd) and owner.kit.counts.breaks == 0
    client.config_set("maxmemory", client.info()["used_memory"] + 2**21)
    assert crowd.run(request(400, seed=1))[-1].prefill_workers == 1
    crowd.assert_nothing_is_left()


def test_a_twin_that_waits_for_the_prompt_gets_its_reply(crowd):
    """It asks for a checkpoint at a place that the line has passed."""
    crowd.add(), crowd.add()
    job_id = crowd.submit(BODY)
    crowd.read_to(job_id, 300)
    twin = request(400, seed=1, start=BODY.prompt[:200])
    twin_id = crowd.submit(twin)
    assert crowd.finish(job_id).reply == undisturbed(crowd)
    assert crowd.finish(twin_id).reply == alone(crowd.model, twin).reply
