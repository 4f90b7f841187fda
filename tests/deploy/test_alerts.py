"""Each alert, through `promtool test rules`: it fires for the fault, and stays silent for what only looks like it."""

import json
import re
from typing import NamedTuple

import pytest
import yaml

from tests.deploy.tools import PROMETHEUS, run
from tests.support.paths import ROOT

ALERTS = ROOT / "deploy/prometheus/alerts.yml"
RULES = {rule["alert"]: rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]}


class Case(NamedTuple):
    alert: str
    story: str
    # Series to values, one a minute for half an hour, at the end of which the alert is read.
    series: dict
    # The labels of each alert that fires.
    firing: tuple = ()


def fleet(**values):
    """Two API replicas that report the same fleet."""
    return {
        f'bonsaiq_{name}{{instance="{replica}", model="m"}}': text for name, text in values.items() for replica in "ab"
    }


def apis(name, a, b, labels=""):
    return {f'{name}{{instance="a"{labels}}}': a, f'{name}{{instance="b"{labels}}}': b}


def responses(route, status, values):
    return {f'bonsaiq_http_responses_total{{route="{route}", status="{status}"}}': values}


def jobs(**values):
    series = (apis("bonsaiq_jobs_total", text, text, f', model="m", status="{name}"') for name, text in values.items())
    return {name: text for part in series for name, text in part.items()}


def redis_fault(name, values):
    return apis("bonsaiq_redis_fault", values, values, f', fault="{name}"')


def redis_memory(used, limit):
    return apis("bonsaiq_redis_memory_bytes", used, used) | apis("bonsaiq_redis_memory_limit_bytes", limit, limit)


API = ', job="bonsaiq-api"'
REDIS_UP = apis("bonsaiq_redis_up", "1x30", "1x30")
OTHER_MODEL = {'bonsaiq_workers{instance="a", model="other"}': "1x30"}
STUCK = 'bonsaiq_worker_state{instance="w", state="stuck"}'
KV = 'bonsaiq_worker_kv_cache_usage_perc{instance="w"}'
STORE = 'bonsaiq_worker_store_failing{instance="w"}'
UNSERVED = 'bonsaiq_tenant_unserved_seconds{instance="a", tenant="t"}'
ANSWERED = responses("/v1/completions", 200, "0+90x30")
WHOLE, MODEL, WORKER = ({},), ({"model": "m"},), ({"instance": "w"},)

CASES = [
    Case("NoApi", "both are down", apis("up", "0x30", "1x20 0x9", API), WHOLE),
    Case("NoApi", "no pod exists", {}, ({"job": "bonsaiq-api"},)),
    Case("NoApi", "one is left", apis("up", "0x30", "1x30", API)),
    Case("RedisDown", "nobody reaches it", apis("bonsaiq_redis_up", "1x25 0x4", "1x25 0x4"), WHOLE),
    Case("RedisDown", "one replica is cut off", apis("bonsaiq_redis_up", "0x30", "1x30")),
    Case("RedisRefuses", "its disk is full", redis_fault("disk_failing", "0x25 1x4"), ({"fault": "disk_failing"},)),
    Case("RedisRefuses", "a failover", redis_fault("read_only", "0x28 1x1")),
    Case("RedisRefuses", "it is down", redis_fault("unreachable", "1x30")),
    Case("NoWorker", "jobs wait", REDIS_UP | OTHER_MODEL | fleet(workers="0x30", num_requests_waiting="3x30"), MODEL),
    Case("NoWorker", "no worker ever came", REDIS_UP, WHOLE),
    Case("NoWorker", "a retired model", REDIS_UP | OTHER_MODEL | fleet(workers="0x30", num_requests_waiting="0x30")),
    Case("NoWorker", "a restart", REDIS_UP | fleet(workers="1x27 0x2", num_requests_waiting="3x30")),
    Case("QueueGrowing", "it grows", fleet(num_interactive_requests_waiting="0+2x30", slots="4x30"), MODEL),
    Case("QueueGrowing", "it shrinks", fleet(num_interactive_requests_waiting="90-2x30", slots="4x30")),
    Case("QueueGrowing", "it is short", fleet(num_interactive_requests_waiting="0+1x30", slots="30x30")),
    Case("WorkerStuck", "it hung and was restarted", {STUCK: "0x24 1 _ 0x3"}, WORKER),
    Case("WorkerStuck", "that was long ago", {STUCK: "1 0x29"}),
    Case("Failovers", "two died", fleet(lost_workers_total="0x9 1x9 2x10"), MODEL),
    Case("Failovers", "one died, and two replicas say so", fleet(lost_workers_total="5x9 6x20")),
    Case("Errors", "a tenth fail", ANSWERED | responses("/v1/completions", 503, "0+10x30"), WHOLE),
    Case("Errors", "few fail", ANSWERED | responses("/v1/completions", 500, "0+1x30")),
    Case("Errors", "clients err", ANSWERED | responses("/v1/completions", 429, "0+90x30")),
    Case("Errors", "probes fail", ANSWERED | responses("/health", 503, "0+90x30")),
    Case("JobsFailing", "a tenth fail", jobs(finished="0+9x30", failed="0+1x30"), MODEL),
    Case("JobsFailing", "many are canceled", jobs(finished="0+9x30", failed="7x30", canceled="0+9x30")),
    Case("KvFull", "it stays full", {KV: "0.95x30"}, WORKER),
    Case("KvFull", "a peak", {KV: "0.5x25 0.95x4"}),
    Case("StoreFailing", "it is down", {STORE: "0x10 1x19"}, WORKER),
    Case("StoreFailing", "it comes and goes", {STORE: "1 1 0 " * 10 + "1"}, WORKER),
    Case("StoreFailing", "a short outage", {STORE: "0x26 1x3"}),
    Case("TenantStarved", "others run", {UNSERVED: "0+60x30"} | fleet(num_requests_running="2x30"), ({"tenant": "t"},)),
    Case("TenantStarved", "nobody runs", {UNSERVED: "0+60x30"} | fleet(num_requests_running="0x30")),
    Case("TenantStarved", "short waits", {UNSERVED: "20x30"} | fleet(num_requests_running="2x30")),
    Case("RedisMemory", "nearly full", redis_memory("90x30", "100x30"), WHOLE),
    Case("RedisMemory", "half full", redis_memory("50x30", "100x30")),
    Case("RedisMemory", "no limit", redis_memory("90x30", "0x30")),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.alert}: {case.story}")
def test_an_alert(case, tmp_path):
    name = f"Bonsaiq{case.alert}"
    labels = [", ".join(f'{key}="{value}"' for key, value in labels.items()) for labels in case.firing]
    check = {
        "expr": f'sum without (alertname, alertstate, severity) (ALERTS{{alertname="{name}", alertstate="firing"}})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f"{{{text}}}", "value": 1} for text in labels],
    }
    series = [{"series": series, "values": values} for series, values in case.series.items()]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    run(PROMETHEUS / "promtool", "test", "rules", tmp_path / "test.yml")


def test_every_alert_fires_stays_silent_and_has_a_runbook():
    assert {(f"Bonsaiq{case.alert}", bool(case.firing)) for case in CASES} == {
        (name, fires) for name in RULES for fires in (True, False)
    }
    runbook = (ROOT / "docs/monitoring.md").read_text().partition("\n## Alerts\n")[2]
    assert re.findall(r"^\| `(Bonsaiq\w+)`", runbook, re.MULTILINE) == list(RULES)
    assert {rule["annotations"]["runbook"] for rule in RULES.values()} == {"docs/monitoring.md#alerts"}
