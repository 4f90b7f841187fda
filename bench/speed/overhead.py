"""What everything around the engine costs. A few percent would drown in noise, so the worker's timers are used."""

import statistics

from bench import model_files
from bench.sampling import VOCAB, median_ms, zipf_rows
from bench.servers import Server
from bench.speed.contenders import Settings, complete, our_server, steady_rate, token_times
from bench.speed.results import Check, Result
from bonsaiq.native.engine import STAGES
from tests.support.sampling import make_sampler

REPLY_TOKENS, FIRST_TOKENS = 128, 15
STEP_SHARE_TARGET, FIRST_TOKEN_TARGET_MS, DRAW_TARGET_MS = 0.03, 15, 0.5
_STAGE_METRIC = "bonsaiq_worker_stage_seconds_total"


def overhead(settings: Settings) -> Result:
    with our_server(model_files.smollm(), slots=2) as server:
        share, parts = sorted(_outside_a_step(server) for _ in range(settings.rounds))[settings.rounds // 2]
        added_ms = statistics.median(added_to_first_token_ms(server) for _ in range(FIRST_TOKENS * settings.rounds))
    draw_ms = median_ms(make_sampler(VOCAB, []).draw, zipf_rows())
    return Result(
        checks=[
            Check(
                what="Python, Redis and sampling in a SmolLM2-360M decode step",
                figure=f"{share:.1%} ({parts})",
                target=f"under {STEP_SHARE_TARGET:.0%}",
                met=share < STEP_SHARE_TARGET,
            ),
            Check(
                what=f"One draw from {VOCAB:,} logits, default settings",
                figure=f"{draw_ms:.2f} ms",
                target=f"under {DRAW_TARGET_MS} ms",
                met=draw_ms < DRAW_TARGET_MS,
            ),
            Check(
                what="What the API and the queue add to the first token",
                figure=f"{added_ms:.1f} ms",
                target=f"under {FIRST_TOKEN_TARGET_MS} ms",
                met=added_ms < FIRST_TOKEN_TARGET_MS,
            ),
        ]
    )


def engine_s(server: Server) -> float:
    stages = server.worker_metric(_STAGE_METRIC)
    return sum(stages[stage] for stage in STAGES)


def _worker_seconds(server: Server) -> dict[str, float]:
    return {
        "engine": engine_s(server),
        "sampling": server.worker_metric(_STAGE_METRIC)["sampling"],
        "Redis": server.worker_metric("bonsaiq_worker_redis_seconds_sum")[""],
    }


def _outside_a_step(server: Server) -> tuple[float, str]:
    """As a share of the time from token to token, and by part."""
    before = _worker_seconds(server)
    step_ms = 1000 / steady_rate(token_times(complete(server, 1, REPLY_TOKENS)))
    parts_ms = {part: 1000 * (total - before[part]) / REPLY_TOKENS for part, total in _worker_seconds(server).items()}
    parts_ms["Python"] = step_ms - sum(parts_ms.values())
    del parts_ms["engine"]
    return sum(parts_ms.values()) / step_ms, ", ".join(f"{part} {ms:.2f} ms" for part, ms in parts_ms.items())


def added_to_first_token_ms(server: Server) -> float:
    before_s = engine_s(server)
    stream = complete(server, 8, 1)
    return 1000 * (token_times(stream)[0] - stream.sent_at - (engine_s(server) - before_s))
