"""Vectors and scores against those of sentence-transformers, and against themselves under any load."""

import numpy as np
import pytest

from bonsaiq.models.load import load_model
from bonsaiq.native.engine import instruction_sets
from bonsaiq.protocol.encoding import Encoding, Text
from bonsaiq.protocol.errors import ModelError
from bonsaiq.protocol.generation import Generation
from bonsaiq.worker.encode import readout
from bonsaiq.worker.encode import runner as runner_module
from bonsaiq.worker.model.memory_plan import plan_memory
from tests.support.encoders import (
    E5,
    EMBEDDERS,
    MINILM,
    MS_MARCO,
    MULTILINGUAL,
    PAIRS,
    QUERY,
    RERANKERS,
    TEXTS,
    write_encoder,
)
from tests.support.encoding import LocalEncoder, cosines, reference
from tests.support.paths import DATA

GGUF_EMBEDDERS = ["bert.gguf", "xlm-roberta.gguf", "nomic-bert.gguf", "qwen3-embedding.gguf"]


@pytest.fixture
def located(tmp_path):
    return lambda name: DATA / "encoders" / name if name.endswith(".gguf") else write_encoder(tmp_path, name)


@pytest.mark.parametrize("name", [*EMBEDDERS, *GGUF_EMBEDDERS])
def test_vectors_are_those_of_sentence_transformers(located, name):
    with LocalEncoder(located(name)) as model:
        vectors, expected = model.run(input=TEXTS), reference(name.removesuffix(".gguf"))
    assert cosines(vectors, expected).min() >= 0.999
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(np.linalg.norm(expected, axis=1), rel=0.01)
    # Random models give all texts much the same vector, so the small part that tells them apart is checked too.
    assert cosines(vectors - vectors.mean(0), expected - expected.mean(0)).min() >= 0.99


@pytest.mark.parametrize("name", [*RERANKERS, "xlm-roberta-reranker.gguf", "qwen3-reranker.gguf"])
def test_scores_are_those_of_sentence_transformers(located, name):
    expected = reference(name.removesuffix(".gguf"))
    with LocalEncoder(located(name)) as model:
        logits = model.scores(PAIRS[: len(expected)], raw_scores=True)
        assert model.scores(PAIRS[:2]) == pytest.approx(1 / (1 + np.exp(-logits[:2])), rel=1e-6)
    assert np.abs(logits - expected).max() <= 0.1 * np.ptp(expected)


@pytest.mark.parametrize("name", [MINILM, *(pytest.param(name, marks=pytest.mark.slow) for name in (E5, MULTILINGUAL))])
def test_real_embedding_models(name):
    with LocalEncoder(name) as model:
        vectors = model.run(input=TEXTS)
    assert cosines(vectors, reference(name)).min() >= 0.999
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(np.linalg.norm(reference(name), axis=1), rel=0.01)


def test_real_reranker_gives_the_logits_that_its_files_ask_for():
    with LocalEncoder(MS_MARCO) as model:
        assert model.scores(PAIRS) == pytest.approx(reference(MS_MARCO), abs=0.1)


@pytest.mark.parametrize("name", ["bert-modules", "nomic-bert", "qwen3-embedding", "bert-reranker", "qwen3-reranker"])
def test_a_result_has_the_same_bits_alone_in_any_batch_and_on_any_instruction_set(located, name):
    def body(texts):
        return {"query": QUERY, "documents": texts} if name in RERANKERS else {"input": texts}

    path, texts = located(name), [text[:1000] for text in TEXTS]
    with LocalEncoder(path) as model:
        alone = np.concatenate([model.run(**body([text])) for text in texts])
    order = np.random.default_rng(0).integers(len(TEXTS), size=14)
    for threads, instruction_set in enumerate(instruction_sets(), 2):
        with LocalEncoder(path, threads=threads, instruction_set=instruction_set) as model:
            assert model.run(**body([texts[n] for n in order])).tobytes() == alone[order].tobytes(), instruction_set


def test_jobs_that_are_parked_or_dropped_within_a_long_text_change_no_bit_and_lose_no_page(located):
    with LocalEncoder(located("qwen3-embedding")) as model:
        runner, [long], [other] = model.runner, model.jobs(input=TEXTS[-1]), model.jobs(input=TEXTS[-2])
        expected = {"long": model.run(input=TEXTS[-1]), "other": model.run(input=TEXTS[-2])}
        for _ in range(model.plan.states + 1):
            runner.start("dropped", "tenant", other, [])
            runner.step()
            runner.step()
            runner.release("dropped")
            runner.start("long", "tenant", long, [])
            assert [update.prefilled for update in runner.step()] == [512]
            runner.park("long")
            runner.start("other", "tenant", other, [])
            ended = model.finish(1)
            runner.unpark("long")
            ended |= model.finish(1)
            assert {job: rows.tobytes() for job, rows in ended.items()} == {j: r.tobytes() for j, r in expected.items()}


@pytest.mark.parametrize("rows", [20, 45])
@pytest.mark.parametrize("name", ["bert-modules", "bert-reranker"])
def test_a_long_text_goes_through_the_layers_in_turns_with_a_query_and_keeps_its_bits(located, monkeypatch, name, rows):
    def body(texts):
        return {"query": "a", "documents": texts} if name in RERANKERS else {"input": texts}

    with LocalEncoder(located(name)) as model:
        expected = {"long": model.run(**body(TEXTS[::-1])), "short": model.run(**body(["a"]))}
        monkeypatch.setattr(runner_module, "ENCODE_ROWS", rows)
        model.runner.start("long", "tenant", *model.jobs(**body(TEXTS[::-1])), [])
        assert [update.prefilled for update in model.runner.step()] == [rows]
        model.runner.start("short", "other", *model.jobs(**body(["a"])), [])
        ended = model.finish(2)
    assert [(job, ended[job].tobytes()) for job in ended] == [(j, expected[j].tobytes()) for j in ("short", "long")]


def test_two_long_texts_may_end_in_one_step_though_the_engine_holds_only_one(located):
    with LocalEncoder(located("nomic-bert")) as model:
        body = {"input": TEXTS[-2], "truncate_prompt_tokens": 1100}
        expected = model.run(**body).tobytes()
        for job_id in "ab":
            model.runner.start(job_id, "tenant", *model.jobs(**body), [])
            assert [model.runner.step()[0].prefilled for _ in range(2)] == [512, 512]
            model.runner.park(job_id)
        for job_id in "ab":
            model.runner.unpark(job_id)
        assert [rows.tobytes() for rows in model.finish(2).values()] == [expected] * 2


def test_a_gpu_is_refused_before_any_job(located):
    model = load_model(str(located("qwen3-embedding")))
    with pytest.raises(ModelError, match="no GPU kernel gives; use --device cpu"):
        plan_memory(model, slots=1, parking_places=0, ctx_size=None, threads=1, kv_type="q8", device="cuda")


def test_a_small_bert_fits_in_little_memory(located):
    options = {"slots": 2, "parking_places": 2, "ctx_size": None, "threads": 1, "kv_type": "q8"}
    assert plan_memory(load_model(str(located("bert"))), memory_limit=150 << 20, **options).fits


def test_a_vector_is_cut_before_it_is_normalised(located):
    with LocalEncoder(located("bert")) as model:
        whole, cut = model.run(input=TEXTS, normalize=False)[:, :5], model.run(input=TEXTS, dimensions=5)
    assert cut == pytest.approx(whole / np.linalg.norm(whole, axis=1, keepdims=True), abs=1e-6)


def test_extreme_logits_have_scores():
    rows = np.array([[-3e38], [-800], [0], [800], [3e38]], np.float32)
    assert readout.scores(rows, normalize=True).tolist() == [0, 0, 0.5, 1, 1]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (Generation(prompt=(1,), max_tokens=1), "bert can only embed"),
        (Encoding(texts=[Text(tokens=(1,) * 65)], dimensions=1, normalize=True), "65 tokens, but the limit is 64"),
        (Encoding(texts=[Text(tokens=(9999,))], dimensions=1, normalize=True), "token 9999 is not among"),
        (Encoding(texts=[Text(tokens=(1,))], dimensions=65, normalize=True), "only 64 dimensions"),
    ],
)
def test_a_bad_job_fails_alone(located, job, message):
    with LocalEncoder(located("bert")) as model:
        model.runner.start("bad", "tenant", job, [])
        model.runner.start("good", "tenant", *model.jobs(input=QUERY), [])
        endings = {update.job_id: update.events[-1] for update in model.runner.step()}
    assert (endings["good"].kind, endings["bad"].code) == ("done", "invalid")
    assert message in endings["bad"].message
