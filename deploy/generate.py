"""Writes the Grafana dashboards, and the alerts as a PrometheusRule. Run it after a change here or in alerts.yml."""

import itertools
import json
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]

ALL = 'namespace=~"$namespace"'
MODEL = f'{ALL}, model=~"$model"'
WORKER = f'{ALL}, instance=~"$worker"'
TENANT = f'{ALL}, tenant=~"$tenant"'
REQUESTS = f'{ALL}, route!~".*/(health|readyz|livez|metrics)"'
DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
GRID_WIDTH = 24
SIBLINGS = {
    "type": "dashboards",
    "tags": ["bonsaiq"],
    "keepTime": True,
    **dict.fromkeys(("title", "icon", "tooltip"), ""),
    **dict.fromkeys(("asDropdown", "includeVars", "targetBlank"), False),
}


class Panel(NamedTuple):
    title: str
    unit: str
    # Legend to query.
    queries: dict[str, str]
    description: str = ""
    kind: str = "timeseries"
    stacked: bool = False


def stat(title: str, unit: str, query: str, description: str = "") -> Panel:
    return Panel(title, unit, {title: query}, description, kind="stat")


def rate(name: str, labels: str) -> str:
    return f"rate(bonsaiq_{name}{{{labels}}}[$__rate_interval])"


def fleet(series: str, by: str = "") -> str:
    """Every API replica reports the whole fleet, so replicas are combined with max before anything is summed."""
    return f"sum{f' by ({by})' if by else ''} (max by (namespace, model{f', {by}' if by else ''}) ({series}))"


def level(name: str) -> str:
    return fleet(f"bonsaiq_{name}{{{MODEL}}}")


def quantiles(name: str, labels: str) -> dict[str, str]:
    buckets = f"sum by (le) ({rate(f'{name}_seconds_bucket', labels)})"
    return {f"p{percent}": f"histogram_quantile({percent / 100}, {buckets})" for percent in (50, 95, 99)}


def worker_level(name: str) -> dict[str, str]:
    return {"{{instance}}": f"bonsaiq_worker_{name}{{{WORKER}}}"}


def worker_rate(name: str, by: str = "instance") -> str:
    return f"sum by ({by}) ({rate(f'worker_{name}_total', WORKER)})"


def each_worker(name: str) -> dict[str, str]:
    return {"{{instance}}": worker_rate(name)}


def each_tenant(name: str) -> dict[str, str]:
    return {"{{tenant}}": f"max by (tenant) (bonsaiq_tenant_{name}{{{TENANT}}})"}


def acceptance(by: str) -> dict[str, str]:
    return {f"{{{{{by}}}}}": f"{worker_rate('draft_accepted_tokens', by)} / {worker_rate('draft_tokens', by)}"}


DIALECTS = "Of requests that wait for their reply; /v1/jobs is left out."
SERVICE = {
    "Is it serving?": [
        stat("API replicas", "none", f'sum(up{{{ALL}, job="bonsaiq-api"}})'),
        stat("API replicas that reach Redis", "none", f"sum(bonsaiq_redis_up{{{ALL}}})"),
        stat("Workers", "none", level("workers"), "Draining workers are left out."),
        stat("Jobs waiting", "none", level("num_requests_waiting")),
        stat("Longest wait", "s", f'max(bonsaiq_oldest_wait_seconds{{{MODEL}, priority="interactive"}})'),
        stat("Reply tokens a second", "none", fleet(rate("generation_tokens_total", MODEL))),
    ],
    "How long do users wait?": [
        Panel("First token", "s", quantiles("time_to_first_token", MODEL), DIALECTS),
        Panel("Between tokens", "s", quantiles("inter_token_latency", MODEL), DIALECTS),
        Panel("Whole reply", "s", quantiles("e2e_request_latency", MODEL), DIALECTS),
    ],
    "Are there enough workers?": [
        Panel(
            "Jobs and slots",
            "none",
            {
                "waiting": level("num_requests_waiting"),
                "waiting, interactive": level("num_interactive_requests_waiting"),
                "running or parked": level("num_requests_running"),
                "slots": level("slots"),
            },
        ),
        Panel("From the queue to a slot", "s", quantiles("worker_request_queue_time", ALL), "Of every model."),
        Panel(
            "Tokens a second",
            "none",
            {
                "prompt": fleet(rate("prompt_tokens_total", MODEL)),
                "reply": fleet(rate("generation_tokens_total", MODEL)),
            },
            "A token counts once, however often it is replayed.",
        ),
    ],
    "What is failing?": [
        Panel("Responses", "reqps", {"{{status}}": f"sum by (status) ({rate('http_responses_total', REQUESTS)})"}),
        Panel("Jobs that end", "ops", {"{{status}}": fleet(rate("jobs_total", MODEL), "status")}),
        Panel(
            "Failovers in the last 10 minutes",
            "none",
            {
                "workers lost": fleet(f"increase(bonsaiq_lost_workers_total{{{MODEL}}}[10m])"),
                "jobs put back": fleet(f"increase(bonsaiq_failovers_total{{{MODEL}}}[10m])"),
            },
        ),
    ],
    "Do Redis and the API have room?": [
        Panel(
            "Redis memory",
            "bytes",
            {
                "used": f"max(bonsaiq_redis_memory_bytes{{{ALL}}})",
                "limit": f"max(bonsaiq_redis_memory_limit_bytes{{{ALL}}})",
            },
            "A limit of 0 is none.",
        ),
        Panel("API CPU", "percentunit", {"{{instance}}": rate("process_cpu_seconds_total", ALL)}, "One core at most."),
        Panel("API memory", "bytes", {"{{instance}}": f"bonsaiq_process_resident_memory_bytes{{{ALL}}}"}),
    ],
}

WORKERS = {
    "Is every worker well?": [
        Panel("States", "none", {"{{state}}": f"sum by (state) (bonsaiq_worker_state{{{WORKER}}})"}, stacked=True),
        Panel(
            "Versions",
            "none",
            {
                "{{fingerprint}}": f"count by (fingerprint) (bonsaiq_worker_slots{{{WORKER}}})",
                "{{version}} on {{instruction_set}}": (
                    f"count by (version, instruction_set) (bonsaiq_worker_build_info{{{WORKER}}})"
                ),
            },
            "Workers by the fingerprint of their model, and by release.",
        ),
        Panel("Resident memory", "bytes", worker_level("process_resident_memory_bytes")),
    ],
    "Is the load even?": [
        Panel("Jobs in a slot", "none", worker_level("num_requests_running")),
        Panel("Reply tokens a second", "none", each_worker("generation_tokens")),
        Panel("Prompt tokens computed a second", "none", each_worker("prompt_tokens")),
        Panel("Cores in use", "none", each_worker("process_cpu_seconds")),
    ],
    "Where does the time go?": [
        Panel("One step", "s", quantiles("worker_step", WORKER)),
        Panel(
            "Seconds a second, by stage",
            "none",
            {"{{stage}}": worker_rate("stage_seconds", "stage")},
            "`draft` includes engine time that other stages count too.",
        ),
        Panel(
            "Grammar masks, part of the step",
            "percentunit",
            {
                "{{instance}}": "sum by (instance) ({}) / sum by (instance) ({})".format(
                    rate("worker_stage_seconds_total", f'{WORKER}, stage="mask"'),
                    rate("worker_step_seconds_sum", WORKER),
                )
            },
        ),
        Panel("The call to Redis after a step", "s", quantiles("worker_redis", WORKER)),
    ],
    "Is the cache large enough?": [
        Panel(
            "Prompt tokens found in the cache",
            "percentunit",
            {"{{instance}}": f"{worker_rate('prefix_cache_hits')} / {worker_rate('prefix_cache_queries')}"},
        ),
        Panel("KV pages that jobs hold", "percentunit", worker_level("kv_cache_usage_perc"), "The rest is cache."),
        Panel(
            "Evictions",
            "ops",
            {
                "pages, {{instance}}": worker_rate("cache_evicted_pages"),
                "checkpoints, {{instance}}": worker_rate("cache_evicted_checkpoints"),
            },
        ),
    ],
    "Does the prompt store pay?": [
        Panel(
            "Prompt tokens found, by tier", "none", {"{{tier}}": worker_rate("cache_hit_tokens", "tier")}, stacked=True
        ),
        Panel("Seconds saved a second", "none", each_worker("store_saved_seconds")),
        Panel(
            "Bytes held",
            "bytes",
            {"{{tier}}, {{instance}}": f"bonsaiq_worker_cache_bytes{{{WORKER}}}"},
            "Workers that share a store each report all of it.",
        ),
        Panel("Store faults", "ops", {"{{fault}}": worker_rate("store_faults", "fault")}),
    ],
    "Are long prompts read together?": [
        Panel(
            "Prompt tokens read together",
            "none",
            {"{{role}}": worker_rate("split_tokens", "role")},
            "A token counts once for its owner, and once for each partner.",
        ),
        Panel(
            "Prompt tokens waiting", "none", {"{{model}}": f"max by (model) (bonsaiq_prompt_tokens_waiting{{{ALL}}})"}
        ),
        Panel("Workers that help", "none", {"{{model}}": f"max by (model) (bonsaiq_workers_helping{{{ALL}}})"}),
        Panel("Time spent helping", "percentunit", each_worker("split_helping_seconds")),
        Panel("Sent through Redis", "Bps", each_worker("split_sent_bytes")),
        Panel("Partners lost", "ops", each_worker("split_breaks"), "Most often to a job of their own."),
    ],
    "Do drafts pay?": [
        Panel("Accepted, by source", "percentunit", acceptance("source")),
        Panel("Accepted, by depth", "percentunit", acceptance("depth")),
    ],
    "Are jobs interrupted?": [
        Panel("Pre-emptions", "ops", each_worker("num_preemptions")),
        Panel("Parked jobs", "none", worker_level("num_requests_parked")),
        Panel("Replies taken over from another worker", "ops", each_worker("resumes")),
    ],
}

TENANTS = {
    "Who uses the fleet?": [
        Panel("Share of the last minute's tokens", "percentunit", each_tenant("share"), stacked=True),
        Panel("Tokens a minute", "none", each_tenant("tokens_per_minute"), "Prompt and reply tokens."),
        Panel("Slots held", "none", each_tenant("requests_running"), stacked=True),
    ],
    "Who is waiting?": [
        Panel("Jobs waiting", "none", each_tenant("requests_waiting")),
        Panel(
            "Waiting without any slot",
            "s",
            each_tenant("unserved_seconds"),
            "The age of the next interactive job of a tenant that has none running.",
        ),
    ],
    "Is anyone turned away?": [
        Panel(
            "Refusals, of all tenants",
            "reqps",
            {
                meaning: "sum({}) or vector(0)".format(rate("http_responses_total", f'{ALL}, status="{status}"'))
                for status, meaning in ((429, "over a limit"), (401, "unknown key"))
            },
        )
    ],
}


def variable(name: str, series: str, label: str) -> dict[str, Any]:
    return {
        "name": name,
        "type": "query",
        "datasource": DATASOURCE,
        "query": f"label_values({series}, {label})",
        "refresh": 2,
        "multi": True,
        "includeAll": True,
        "allValue": ".*",  # matches a missing label too, as `namespace` is outside Kubernetes
        "current": {"text": "All", "value": "$__all"},
    }


def panel_json(panel: Panel) -> dict[str, Any]:
    defaults: dict[str, Any] = {"unit": panel.unit, "min": 0}
    if panel.kind == "stat":
        defaults["color"] = {"mode": "fixed", "fixedColor": "text"}
    elif panel.stacked:
        defaults["custom"] = {"stacking": {"mode": "normal"}, "fillOpacity": 40}
    return {
        "type": panel.kind,
        "title": panel.title,
        "description": panel.description,
        "datasource": DATASOURCE,
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "targets": [
            {"refId": chr(ord("A") + index), "expr": query, "legendFormat": legend}
            for index, (legend, query) in enumerate(panel.queries.items())
        ],
    }


def dashboard(name: str, rows: dict[str, list[Panel]], own_variable: dict[str, Any]) -> str:
    panels: list[dict[str, Any]] = []
    ids, top = itertools.count(1), 0
    for question, row in rows.items():
        place = {"x": 0, "y": top, "w": GRID_WIDTH, "h": 1}
        heading = {"type": "row", "title": question, "collapsed": False, "panels": []}
        panels.append({"id": next(ids), **heading, "gridPos": place})
        width, height = GRID_WIDTH // len(row), 4 if row[0].kind == "stat" else 8
        for index, panel in enumerate(row):
            place = {"x": index * width, "y": top + 1, "w": width, "h": height}
            panels.append({"id": next(ids), **panel_json(panel), "gridPos": place})
        top += 1 + height
    variables = [
        {"name": "datasource", "type": "datasource", "query": "prometheus"},
        variable("namespace", "bonsaiq_redis_up", "namespace"),
        own_variable,
    ]
    content = {
        "uid": f"bonsaiq-{name}",
        "title": f"bonsaiq: {name}",
        "tags": ["bonsaiq"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-1h", "to": "now"},
        "links": [SIBLINGS],
        "templating": {"list": variables},
    }
    # One panel to a line, so that a diff names the panels that changed.
    fields = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in content.items()]
    lines = ",\n".join(f"    {json.dumps(panel)}" for panel in panels)
    return "\n".join(["{", *fields, '  "panels": [', lines, "  ]", "}\n"])


def prometheus_rule() -> str:
    head = """\
        # Written by deploy/generate.py from deploy/prometheus/alerts.yml.
        apiVersion: monitoring.coreos.com/v1
        kind: PrometheusRule
        metadata:
          name: bonsaiq
        spec:
        """
    return textwrap.dedent(head) + textwrap.indent((ROOT / "deploy/prometheus/alerts.yml").read_text(), "  ")


def files() -> dict[Path, str]:
    dashboards = (
        ("service", SERVICE, variable("model", f"bonsaiq_workers{{{ALL}}}", "model")),
        ("workers", WORKERS, variable("worker", f"bonsaiq_worker_state{{{ALL}}}", "instance")),
        ("tenants", TENANTS, variable("tenant", f"bonsaiq_tenant_share{{{ALL}}}", "tenant")),
    )
    written = {ROOT / f"deploy/grafana/dashboards/{name}.json": dashboard(name, *rest) for name, *rest in dashboards}
    return written | {ROOT / "k8s/components/prometheus-operator/rules.yaml": prometheus_rule()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
