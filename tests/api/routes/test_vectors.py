"""A real embedding model and a real reranker behind one `serve`, through HTTP and the packages that people use."""

import http.client
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import openai
import pytest

from bonsaiq.api.access.config_file import hash_key
from bonsaiq.cli.commands.batch import batch
from tests.api.batches.calls import await_batch, jsonl, rows, start
from tests.api.calls import CHAT, client_of, whole
from tests.api.harness import Api
from tests.api.served import user
from tests.support.encoders import MINILM, MS_MARCO, QUERY, TEXTS, write_encoder
from tests.support.encoding import LocalEncoder, cosines, reference
from tests.support.paths import SAPLING
from tests.support.redis_server import RedisServer, wait_until
from tests.support.service import Serve, Worker

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
# Those that fit. The first answers QUERY.
SHORT = TEXTS[:5]
DOCUMENTS = SHORT[::-1]


@pytest.fixture(scope="module")
def serve():
    models = ("--model", MINILM, "--model", MS_MARCO, "--model", SAPLING)
    with Serve(*models, "--threads", 1, "--ctx-size", 1024, model=None, timeout_s=280) as server:
        yield server
        assert "Traceback" not in server.log and "chat template" not in server.log


@pytest.fixture(scope="module")
def vectors(serve):
    return embedded(serve, input=SHORT)


@pytest.fixture(scope="module")
def ranking(serve):
    return whole(serve, RERANK, query=QUERY, documents=DOCUMENTS)["results"]


def embedded(server, **body):
    data = whole(server, EMBED, **body)["data"]
    assert [item["index"] for item in data] == list(range(len(data)))
    return [item["embedding"] for item in data]


def post_as(server, tenant, path, **body):
    return server.http.post(path, json=body, headers={"X-Tenant": tenant})


def jobs_of(server, tenant):
    return server.http.get("/v1/jobs?limit=1000", headers={"X-Tenant": tenant}).json()["data"]


def usage_of(server, tenant):
    rows = server.http.get(f"/v1/usage?by=model&tenant={tenant}").json()["data"]
    return {row["model"]: (row["requests"], row["prompt_tokens"], row["completion_tokens"]) for row in rows}


def test_vectors_are_right_in_every_form(serve, vectors):
    assert cosines(np.array(embedded(serve, input=TEXTS, truncate=True)), reference(MINILM)).min() >= 0.999
    ids = whole(serve, "/tokenize", model=MINILM, content=SHORT[0])["tokens"]
    framed = whole(serve, "/tokenize", model=MINILM, content=SHORT[0], add_special=True)["tokens"]
    assert framed == [101, *ids, 102]
    for form in (SHORT[0], ids, [framed], framed):
        assert embedded(serve, input=form) == vectors[:1]
    assert whole(serve, "/embeddings", content=SHORT[1]) == [{"index": 0, "embedding": vectors[1:2]}]


def test_a_ranking_is_sorted_and_cut(serve, ranking):
    logits = reference(MS_MARCO)[: len(SHORT)][::-1]
    assert [each["relevance_score"] for each in ranking] == sorted(
        (e["relevance_score"] for e in ranking), reverse=True
    )
    assert {each["index"]: each["relevance_score"] for each in ranking} == pytest.approx(
        dict(enumerate(logits)), abs=0.1
    )
    documents = [{"text": text} for text in DOCUMENTS]
    best = whole(serve, "/rerank", query=QUERY, documents=documents, top_n=1, return_documents=True)["results"]
    assert best == [ranking[0] | {"document": {"text": SHORT[0]}}]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (EMBED, {"input": ["a", "a " * 255]}, "input[1]: is too long: it has 257 tokens, and this model's maximum"),
        (
            RERANK,
            {"query": "a", "documents": ["a", "a " * 509]},
            "documents[1]: is too long: with the query it has 513",
        ),
        (EMBED, {"input": "a", "model": MS_MARCO}, f"cannot embed; use {MINILM}"),
        (EMBED, {"input": "a", "model": SAPLING.stem}, f"is a chat model, and cannot embed; use {MINILM}"),
        (CHAT, {"messages": user("Hi"), "model": MINILM}, f"cannot write text; use {SAPLING.stem}"),
        ("/v1/jobs", {"prompt": "Hi", "model": MS_MARCO}, f"cannot write text; use {SAPLING.stem}"),
    ],
)
def test_refusals(serve, path, body, message):
    response = serve.http.post(path, json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_a_request_of_several_jobs_counts_once_and_leaves_nothing(serve, vectors):
    answer = post_as(serve, "counted", EMBED, input=SHORT * 40).json()
    assert [item["embedding"] for item in answer["data"]] == vectors * 40
    tokens = 40 * whole(serve, EMBED, input=SHORT)["usage"]["prompt_tokens"]
    assert answer["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens} and tokens > 2048
    assert usage_of(serve, "counted") == {MINILM: (1, tokens, 0)}
    wait_until(lambda: not jobs_of(serve, "counted"), "the jobs to be erased")


def test_a_hundred_thousand_chunks_hold_up_no_query_and_go_with_their_client(serve, vectors):
    with closing(http.client.HTTPConnection(serve.url.removeprefix("http://"))) as bulk:
        bulk.request("POST", EMBED, json.dumps({"input": ["a tree"] * 100_000}), {"X-Tenant": "bulk"})
        wait_until(lambda: jobs_of(serve, "bulk"), "the first job", timeout_s=120)
        for tenant in ("other", "bulk"):
            assert post_as(serve, tenant, EMBED, input=SHORT[0]).json()["data"][0]["embedding"] == vectors[0]
        assert 1 <= len(jobs_of(serve, "bulk")) <= 8
    wait_until(lambda: not jobs_of(serve, "bulk"), "the jobs to be erased")
    assert usage_of(serve, "bulk")[MINILM][1] < 100_000


def test_batch(serve, vectors, ranking, tmp_path):
    lines = [
        {"custom_id": "a", "method": "POST", "url": EMBED, "body": {"model": MINILM, "input": SHORT}},
        {"input": SHORT[1]},
        {"query": QUERY, "documents": DOCUMENTS},
    ]
    (tmp_path / "in").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for _ in range(2):
        batch(tmp_path / "in", tmp_path / "out", url=serve.url, tenant="batch")
    results = sorted(map(json.loads, (tmp_path / "out").read_text().splitlines()), key=lambda result: result["line"])
    several, one, ranked = (result["response"]["body"] for result in results)
    assert [item["embedding"] for item in several["data"] + one["data"]] == [*vectors, vectors[1]]
    assert ranked["results"] == ranking
    assert usage_of(serve, "batch")[MINILM][0] == 2, "the second run sends nothing"


def test_openais_batches(serve, vectors, ranking):
    with client_of(serve) as client:
        batch = await_batch(client, start(client, jsonl({"input": SHORT}, {"input": []}, {"input": SHORT[1]}), EMBED))
        several, one = (row["response"]["body"] for row in rows(client, batch.output_file_id))
        assert [item["embedding"] for item in several["data"] + one["data"]] == [*vectors, vectors[1]]
        assert batch.usage.input_tokens == several["usage"]["prompt_tokens"] + one["usage"]["prompt_tokens"]
        assert [row["line"] for row in rows(client, batch.error_file_id)] == [2]
        batch = await_batch(client, start(client, jsonl({"query": QUERY, "documents": DOCUMENTS}), RERANK))
        assert rows(client, batch.output_file_id)[0]["response"]["body"]["results"] == ranking


def test_openai(serve, vectors, ranking):
    with client_of(serve) as client:
        # It asks for base64 unless told otherwise.
        for options in ({}, {"encoding_format": "float"}):
            answer = client.embeddings.create(model=MINILM, input=SHORT, **options)
            assert [item.embedding for item in answer.data] == vectors
        [cut] = client.embeddings.create(model=MINILM, input=SHORT[0], dimensions=64).data
        assert cut.embedding == pytest.approx(vectors[0][:64] / np.linalg.norm(vectors[0][:64]), abs=1e-6)
        assert (
            client.post("/rerank", body={"query": QUERY, "documents": DOCUMENTS}, cast_to=object)["results"] == ranking
        )
        with pytest.raises(openai.BadRequestError, match="maximum context length is 256"):
            client.embeddings.create(model=MINILM, input=TEXTS[-1])


def test_langchain(serve, vectors):
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(
        model=MINILM, base_url=f"{serve.url}/v1", api_key="unused", check_embedding_ctx_length=False, max_retries=0
    )
    assert embeddings.embed_documents(SHORT) == vectors
    [found] = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings).similarity_search(QUERY, k=1)
    assert found.page_content == SHORT[0]


def test_langchain_gets_no_vector_for_openais_token_ids(serve, monkeypatch):
    import tiktoken
    from langchain_openai import OpenAIEmbeddings

    # In place of the vocabulary that it would download. Every id of this one is a valid id of the model too.
    ranks = {bytes([byte]): byte for byte in range(256)}
    foreign = tiktoken.Encoding("bytes", pat_str=r"(?s).", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: foreign)
    embeddings = OpenAIEmbeddings(model=MINILM, base_url=f"{serve.url}/v1", api_key="unused")
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embeddings.embed_query("bonsai")


@pytest.mark.slow
def test_litellm(serve, vectors, ranking):
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or importing it would download a price list
    os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
    import litellm

    address = {"api_base": f"{serve.url}/v1", "api_key": "unused"}
    for provider in ("openai", "hosted_vllm"):
        answer = litellm.embedding(f"{provider}/{MINILM}", SHORT, **address)
        assert [item["embedding"] for item in answer.data] == vectors
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.embedding(f"openai/{MINILM}", TEXTS[-1:], **address)
    for provider, base in (("hosted_vllm", f"{serve.url}/v1"), ("cohere", serve.url), ("jina_ai", serve.url)):
        answer = litellm.rerank(f"{provider}/{MS_MARCO}", QUERY, DOCUMENTS, top_n=2, **address | {"api_base": base})
        assert [{key: each[key] for key in ranking[0]} for each in answer.results] == ranking[:2], provider


@pytest.mark.slow
def test_limits_hold_and_a_dead_workers_texts_go_to_another(tmp_path):
    folder, texts = write_encoder(tmp_path, "bert"), [f"{n} {TEXTS[0]}" for n in range(2000)]
    with LocalEncoder(folder) as model:
        expected = model.run(input=texts)
    keys = "".join(f'[[keys]]\nsha256 = "{hash_key(name)}"\ntenant = "{name}"\n' for name in ("ann", "rated"))
    (tmp_path / "config.toml").write_text("tenants.ann.max_queued = 1\ntenants.rated.tokens_per_minute = 10\n" + keys)
    with (
        RedisServer() as redis,
        Api(redis.url, "--config", tmp_path / "config.toml") as api,
        Worker(redis.url, "--lease", 2, model=folder).ready() as first,
        ThreadPoolExecutor(1) as pool,
    ):
        assert api.post(EMBED, input="a").status_code == 401
        statuses = [api.post(EMBED, {"X-Api-Key": "rated"}, input=texts[:9]).status_code for _ in range(2)]
        assert statuses == [200, 429]

        ann = {"X-Api-Key": "ann"}
        answer = pool.submit(api.whole, EMBED, headers=ann, input=texts)

        def is_frozen_in_a_job():
            first.signal(signal.SIGSTOP)
            if any(job["status"] == "running" for job in api.jobs(ann)):
                return True
            first.signal(signal.SIGCONT)
            return False

        wait_until(is_frozen_in_a_job, "a job to run")
        first.signal(signal.SIGKILL)
        with Worker(redis.url, model=folder):
            assert [item["embedding"] for item in answer.result()["data"]] == expected.tolist()
