"""Replays conversations against bonsaiq and llama-server: prompt tokens computed, and time to the first token.

usage: python -m bench.cache_replay [WORKLOAD...]
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

from bench.model_files import smollm
from bench.peers import Peers, add_peer_options
from bench.servers import Json, Server, bonsaiq_server, llama_server

PROSE = (Path(__file__).parent / "data/opticks.txt").read_text().split()
CONTEXT, TURNS, KEPT_OUTPUTS = 4096, 5, 4


def passage(index: int, words: int) -> str:
    start = index * 211 % (len(PROSE) - words)
    return " ".join(PROSE[start : start + words])


def turn(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def chat(replies: list[str]) -> list[Json]:
    messages = [turn("system", "Answer questions about this text.\n" + passage(0, 400))]
    for index in range(len(replies) + 1):
        messages.append(turn("user", f'What is meant by "{passage(index + 1, 20)}"?'))
        messages += [turn("assistant", reply) for reply in replies[index : index + 1]]
    return messages


def agent_steps(count: int) -> Iterator[tuple[bool, list[Json]]]:
    """Each step's call and output, and whether that is old by now."""
    for index in range(count):
        call = turn("assistant", f"I will read page {index + 1}.")
        yield index < count - KEPT_OUTPUTS, [call, turn("user", f"Page {index + 1}:\n{passage(index + 1, 200)}")]


AGENT_START = [
    turn("system", "You are a research agent. Read the pages one at a time, then summarise them.\n" + passage(0, 150)),
    turn("user", "Summarise the book."),
]


def agent_that_trims(replies: list[str]) -> list[Json]:
    """Old tool output gives way to a note."""
    steps = agent_steps(len(replies) + KEPT_OUTPUTS)
    kept = ([call, turn("user", "[output trimmed]") if old else output] for old, (call, output) in steps)
    return AGENT_START + [message for step in kept for message in step]


def agent_that_drops(replies: list[str]) -> list[Json]:
    """Old steps vanish whole. This is the one kind of edit that llama-server can reuse text after."""
    return AGENT_START + [
        message for old, step in agent_steps(len(replies) + KEPT_OUTPUTS) if not old for message in step
    ]


WORKLOADS = {"chat": chat, "trims": agent_that_trims, "drops": agent_that_drops}


def replay(server: Server, workload: str) -> tuple[int, int, float]:
    """Over all turns but the first: prompt tokens, those computed, and the median seconds to the first token."""
    replies: list[str] = []
    measured = []
    for _ in range(TURNS):
        body = {"messages": WORKLOADS[workload](replies), "max_tokens": 32, "temperature": 0}
        stream = server.stream("/v1/chat/completions", body | {"suffix_reuse": workload != "chat"})
        pieces = [(at, choice["delta"].get("content")) for at, event in stream.events for choice in event["choices"]]
        replies.append("".join(text or "" for _, text in pieces))
        timings = stream.events[-1][1]["timings"]
        first_at = next((at for at, text in pieces if text), pieces[-1][0])
        measured.append((timings["prompt_n"] + timings["cache_n"], timings["prompt_n"], first_at - stream.sent_at))
    sent, computed, waits = zip(*measured[1:], strict=True)
    return sum(sent), sum(computed), statistics.median(waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    add_peer_options(parser)
    args = parser.parse_args()
    model, sizes = smollm("135M"), ("--threads", 2, "--ctx-size", CONTEXT)
    print("| Workload | Server | Prompt tokens | Computed | First token, ms |\n|---|---|---:|---:|---:|")
    for workload in args.workloads or WORKLOADS:
        # Fresh servers, since the agent loops read the same pages and one would find them in the other's cache.
        with (
            bonsaiq_server(model, *sizes, "--slots", 1) as ours,
            llama_server(Peers.of(args), model, *sizes, "--parallel", 1, "--cache-reuse", 64) as theirs,
        ):
            for name, server in (("bonsaiq", ours), ("llama-server", theirs)):
                sent, computed, wait_s = replay(server, workload)
                print(f"| {workload} | {name} | {sent:,} | {computed:,} | {1000 * wait_s:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
