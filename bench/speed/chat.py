"""Eight chat clients at once, beside the best that llama.cpp's library could do for them."""

import itertools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from bench import model_files
from bench.servers import Json, Server, Stream
from bench.speed.contenders import Contender, Lengths, Settings, interleave, library, our_server
from bench.speed.results import Check, Result

CLIENTS, REQUESTS_EACH, CTX_SIZE = 8, 2, 1024
THROUGHPUT_TARGET = 2
ROUTE = "/v1/chat/completions"
_NOTES = (
    "The juniper was repotted in March, and its roots were cut back by a third.",
    "It stands on a balcony that faces west and gets about five hours of sun.",
    "Since June the inner needles have been turning brown, though the tips stay green.",
    "I water it every morning, and again at night when the day has been hot.",
    "The soil is equal parts pumice, lava rock and baked clay.",
    "Two branches were wired last autumn, and the wire has begun to bite into the bark.",
    "A neighbour found spider mites on her roses a few weeks ago.",
    "Winters here are mild, with a handful of frosty nights in January.",
)


def conversation(client: int) -> list[Json]:
    """Prompts of about 60 to 170 tokens and replies of 24 to 56, so that the clients soon fall out of step."""
    draw = random.Random(client)
    requests = []
    for _ in range(REQUESTS_EACH):
        notes = " ".join(draw.sample(_NOTES, draw.randint(1, len(_NOTES))))
        requests.append(
            {
                "messages": [{"role": "user", "content": f"{notes} Explain in detail how I should care for my tree."}],
                "max_tokens": draw.randint(24, 56),
                "seed": client,
                "ignore_eos": True,
                "cache_prompt": False,
                "stream_options": {"include_usage": True},
            }
        )
    return requests


REQUESTS = [request for client in range(CLIENTS) for request in conversation(client)]
REPLY_TOKENS = sum(request["max_tokens"] for request in REQUESTS)


def chat(settings: Settings) -> Result:
    path = model_files.smollm()
    with (
        our_server(path, slots=CLIENTS, ctx_size=CTX_SIZE) as ours,
        library(settings.peers.python(), path, "f16", Lengths(0, stream_steps=12, streams=CLIENTS)) as bare,
    ):
        prompt_tokens = sum(_usage(ours.stream(ROUTE, r | {"max_tokens": 1}))["prompt_tokens"] for r in REQUESTS)
        contenders = {"ours": partial(_load, ours), "library": partial(_library_at_best, bare, prompt_tokens)}
        samples = interleave(contenders, ["chat"], settings.rounds)

    def wait(what: str, measure: str) -> Check:
        seconds = statistics.median(samples["ours"][measure])
        return Check(what=f"{CLIENTS} chat clients: {what}, p95", figure=f"{1000 * seconds:,.0f} ms")

    our_rate, bound = (statistics.median(samples[name]["tokens_per_s"]) for name in contenders)
    throughput = Check(
        what=f"{CLIENTS} chat clients: reply tokens a second, beside the bare library at best",
        figure=f"{our_rate:.0f}; library {bound:.0f} ({our_rate / bound:.2f}×)",
        target=f"{THROUGHPUT_TARGET}×",
        met=our_rate >= THROUGHPUT_TARGET * bound,
    )
    return Result(
        checks=[throughput, wait("time to the first token", "first_s"), wait("time between tokens", "between_s")]
    )


def _load(server: Server, _trial: str) -> dict[str, float]:
    def converse(client: int) -> list[Stream]:
        return [server.stream(ROUTE, request) for request in conversation(client)]

    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        streams = list(itertools.chain.from_iterable(clients.map(converse, range(CLIENTS))))
    seconds = time.perf_counter() - began

    tokens = sum(_usage(stream)["completion_tokens"] for stream in streams)
    if tokens != REPLY_TOKENS:
        raise RuntimeError(f"asked for {REPLY_TOKENS} tokens, but received {tokens}")
    arrivals = [_text_times(stream) for stream in streams]
    first_s = [times[0] - stream.sent_at for stream, times in zip(streams, arrivals, strict=True)]
    between_s = np.concatenate([np.diff(times) for times in arrivals])
    return {
        "tokens_per_s": tokens / seconds,
        "first_s": float(np.percentile(first_s, 95)),
        "between_s": float(np.percentile(between_s, 95)),
    }


def _library_at_best(bare: Contender, prompt_tokens: int, _trial: str) -> dict[str, float]:
    """Estimates a server around it that costs nothing itself, and always has every slot decoding."""
    seconds = prompt_tokens / bare("prefill")["prefill"] + REPLY_TOKENS / bare("streams")["streams"]
    return {"tokens_per_s": REPLY_TOKENS / seconds}


def _usage(stream: Stream) -> dict[str, int]:
    return dict(stream.events[-1][1]["usage"])


def _text_times(stream: Stream) -> list[float]:
    deltas = [(at, choice["delta"]) for at, event in stream.events for choice in event["choices"]]
    return [at for at, delta in deltas if delta.get("content") or delta.get("reasoning_content")]
