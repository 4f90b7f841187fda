"""A 4-token request behind another tenant's flood, on bonsaiq and on llama-server: python -m bench.fleet_flood"""

import argparse
import http.client
import json
import time
from contextlib import ExitStack, closing

from bench.model_files import smollm
from bench.peers import Peers, add_peer_options
from bench.servers import HOST, Server, bonsaiq_server, llama_server

SLOTS, THREADS, CONTEXT = 2, 2, 2048
FLOOD_REQUESTS, FLOOD_TOKENS, SHORT_TOKENS = 8, 400, 4
HEAD_START_S = 0.5


def send(server: Server, tenant: str, seed: int, max_tokens: int | None) -> http.client.HTTPConnection:
    body = {"prompt": f"Story {seed}. Once upon a time", "seed": seed, "ignore_eos": True, "stream": True}
    connection = http.client.HTTPConnection(HOST, server.port)
    headers = {"Content-Type": "application/json", "X-Tenant": tenant}
    connection.request("POST", "/completion", json.dumps(body | {"n_predict": max_tokens or -1}).encode(), headers)
    return connection


def seconds_for(server: Server, tenant: str, max_tokens: int, patience_s: float) -> float | None:
    began = time.perf_counter()
    with closing(send(server, tenant, 99, max_tokens)) as connection:
        connection.sock.settimeout(patience_s)
        try:
            last = connection.getresponse().read().split(b"data: ")[-1]
        except TimeoutError:
            return None
    assert json.loads(last)["tokens_predicted"] == max_tokens
    return time.perf_counter() - began


def behind_flood(server: Server, flood_tokens: int | None, patience_s: float) -> float | None:
    """Closing the flood's connections cancels it on both servers."""
    with ExitStack() as flood:
        for seed in range(FLOOD_REQUESTS):
            flood.enter_context(closing(send(server, "flood", seed, flood_tokens)))
        time.sleep(HEAD_START_S)
        return seconds_for(server, f"light{flood_tokens}", SHORT_TOKENS, patience_s)


def measure(name: str, server: Server, patience_s: float) -> None:
    seconds_for(server, "warm-up", SHORT_TOKENS, 60)
    long_s = seconds_for(server, "alone", FLOOD_TOKENS, 600)
    assert long_s
    cells = []
    for flood_tokens in (FLOOD_TOKENS, None):
        short_s = behind_flood(server, flood_tokens, patience_s)
        shown_s = short_s or patience_s
        cells.append(f"{'' if short_s else 'over '}{shown_s:.2f} s ({shown_s / long_s:.3f})")
    print(f"| {name} | {long_s:.2f} s | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patience", type=float, default=45, help="seconds to wait for the short request")
    add_peer_options(parser)
    options = parser.parse_args()
    peers, model = Peers.of(options), smollm("135M")
    print(f"SmolLM2-135M Q8_0, {SLOTS} slots, {THREADS} threads; {peers.server_version()}")
    print("| Server | One long request | Short, behind the flood (ratio) | The same, flood with no limit |")
    print("|---|---|---|---|")
    with bonsaiq_server(model, "--slots", SLOTS, "--threads", THREADS, "--ctx-size", CONTEXT) as server:
        measure("bonsaiq", server, options.patience)
    with llama_server(peers, model, "--parallel", SLOTS, "--threads", THREADS, "--ctx-size", SLOTS * CONTEXT) as server:
        measure("llama-server", server, options.patience)


if __name__ == "__main__":
    main()
