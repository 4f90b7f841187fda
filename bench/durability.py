"""What it costs a token that Redis writes every change to the disk before it answers.

    python -m bench.durability [--rounds 7] [--tokens 128] [--size 360M]

Two servers take turns, one on a Redis with `serve`'s own settings and one on a Redis that keeps nothing. One percent
would drown in the engine's noise, so the engine's stage timers are taken off the time of a token. Redis's own
processor time is then added whole, as if all of it held up the engine's threads.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from typing import NamedTuple

from bench import model_files
from bench.peers import BUILD
from bench.servers import Server
from bench.speed.contenders import complete, our_server, steady_rate, token_times
from bench.speed.overhead import added_to_first_token_ms, engine_s
from tests.support.redis_server import RedisServer

TARGET = 0.01


class Milliseconds(NamedTuple):
    token: float
    outside_the_engine: float
    redis_processor: float
    added_to_first_token: float


def measure(server: Server, redis: RedisServer, tokens: int) -> Milliseconds:
    def redis_s() -> float:
        used = redis.client.info("cpu")
        return used["used_cpu_sys"] + used["used_cpu_user"]

    engine_before_s, redis_before_s = engine_s(server), redis_s()
    stream = complete(server, 1, tokens)
    token_ms = 1000 / steady_rate(token_times(stream))
    # The whole reply's time, since the stage timers cover its first step too.
    outside_s = token_times(stream)[-1] - stream.sent_at - (engine_s(server) - engine_before_s)
    redis_ms = 1000 * (redis_s() - redis_before_s) / tokens
    return Milliseconds(token_ms, 1000 * outside_s / tokens, redis_ms, added_to_first_token_ms(server))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--size", choices=["135M", "360M"], default="360M")
    options = parser.parse_args()

    model = model_files.smollm(options.size)
    BUILD.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        pairs = []
        for durable in (False, True):
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=BUILD))
            redis = stack.enter_context(RedisServer(options=["--dir", folder], durable=durable))
            server = stack.enter_context(our_server(model, slots=2, environment={"BONSAIQ_REDIS_URL": redis.url}))
            pairs.append((server, redis))
        rounds = [[measure(*pair, options.tokens) for pair in pairs] for _ in range(options.rounds)]

    plain, kept = (Milliseconds(*map(statistics.median, zip(*side, strict=True))) for side in zip(*rounds, strict=True))
    print(f"{'median, ms':24}{'in memory':>12}{'on disk':>12}")
    for name, before, after in zip(Milliseconds._fields, plain, kept, strict=True):
        print(f"{name.replace('_', ' '):24}{before:12.3f}{after:12.3f}")
    cost_ms = kept.outside_the_engine - plain.outside_the_engine + kept.redis_processor - plain.redis_processor
    share = cost_ms / plain.token
    print(f"Durability costs {cost_ms:.3f} ms a token, or {share:.2%}. The target is under {TARGET:.0%}.")
    sys.exit(share >= TARGET)


if __name__ == "__main__":
    main()
