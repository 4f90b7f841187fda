"""A real Prometheus scrapes two APIs and two workers under load, through the death of a worker."""

import contextlib
import json
import math
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from tests.api.harness import Api
from tests.deploy.tools import PROMETHEUS, run, status_of
from tests.support.paths import ROOT, SAPLING
from tests.support.redis_server import RedisServer, free_port, wait_until
from tests.support.service import Process, Worker

DASHBOARDS = sorted((ROOT / "deploy/grafana/dashboards").glob("*.json"))
QUERIES = {
    f"{path.stem}: {panel['title']}: {target['legendFormat']}": target["expr"]
    for path in DASHBOARDS
    for panel in json.loads(path.read_text())["panels"]
    for target in panel.get("targets", ())
}
ENDLESS = {"prompt": "Once", "ignore_eos": True, "grammar": "root ::= [a-z ]*", "max_tokens": 30_000}


class Fleet:
    def __init__(self, stack, checkout, folder):
        self.checkout = checkout
        redis = stack.enter_context(RedisServer(options=["--maxmemory", "256mb"]))
        ports = [free_port(), free_port()]
        flags = ["--slots", 1, "--lease", 3, "--draft", 2, "--ctx-size", 32768, "--metrics-port"]
        self.workers = [stack.enter_context(Worker(redis.url, *flags, port)) for port in ports]
        self.apis = [Api(redis.url, "--config", checkout.secrets / "config.toml") for _ in range(2)]
        for api in self.apis:
            stack.push(api)
            api.http.headers["Authorization"] = f"Bearer {checkout.key}"
        for worker in self.workers:
            worker.ready()
        self._start_prometheus(stack, folder, {"bonsaiq-api": [api.port for api in self.apis], "bonsaiq-worker": ports})

    def _start_prometheus(self, stack, folder, ports):
        """Compose's configuration, with addresses in place of its DNS."""
        config = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(ROOT / "deploy/prometheus" / name) for name in config["rule_files"]]
        for job in config["scrape_configs"]:
            del job["dns_sd_configs"]
            targets = [f"127.0.0.1:{port}" for port in ports[job["job_name"]]]
            job["static_configs"] = [{"targets": targets, "labels": {"namespace": "bonsaiq"}}]
            if secret := job.get("authorization"):
                secret["credentials_file"] = str(self.checkout.secrets / secret["credentials_file"].split("/")[-1])
        (folder / "prometheus.yml").write_text(json.dumps(config))
        address = f"127.0.0.1:{free_port()}"
        flags = {"config.file": folder / "prometheus.yml", "storage.tsdb.path": folder, "web.listen-address": address}
        words = (f"--{name}={value}" for name, value in flags.items())
        server = stack.enter_context(Process(*words, command=[PROMETHEUS / "prometheus"]))
        self.prometheus = stack.enter_context(httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False))
        server.wait_until(lambda: status_of(f"http://{address}/-/ready") == 200, "Prometheus")
        # Counters are scraped at rest first, as they are in a fleet that has run for a while.
        self.wait_for("sum(bonsaiq_redis_up) + count(bonsaiq_worker_build_info)", 4)

    def query(self, expression):
        expression = re.sub(r"\$(namespace|model|worker|tenant)\b", ".*", expression).replace("$__rate_interval", "10m")
        answer = self.prometheus.post("/api/v1/query", data={"query": expression}).json()
        assert answer["status"] == "success", answer
        return [float(sample["value"][1]) for sample in answer["data"]["result"]]

    def wait_for(self, expression, value):
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: self.query(expression) == [value], every_s=0.25)
        assert self.query(expression) == [value], expression

    def converse(self):
        """Returns the usage of each reply."""

        def ask(index):
            prompt = "A juniper wants sun, and a maple wants shade. " * 8 + f"Tree {index} wants"
            body = {"prompt": prompt, "max_tokens": 10 + index, "ignore_eos": True, "grammar": "root ::= [a-z ]*"}
            return self.apis[index % 2].whole("/v1/completions", **body)["usage"]

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(ask, range(8)))


@pytest.fixture(scope="module")
def fleet(checkout, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Fleet(stack, checkout, tmp_path_factory.mktemp("prometheus"))


@pytest.fixture(scope="module")
def usages(fleet):
    first = fleet.converse()
    fleet.wait_for("sum(bonsaiq_e2e_request_latency_seconds_count)", len(first))
    usages = first + fleet.converse()
    fleet.wait_for(f"min(timestamp(up)) > bool {time.time()}", 1)
    return usages


def test_counters_equal_what_the_clients_received(fleet, usages):
    prompt, reply = (sum(usage[f"{part}_tokens"] for usage in usages) for part in ("prompt", "completion"))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert cached > 0
    expected = {
        "min(bonsaiq_generation_tokens_total)": reply,
        "max(bonsaiq_generation_tokens_total)": reply,
        "max(bonsaiq_prompt_tokens_total)": prompt - cached,
        'max(bonsaiq_jobs_total{status="finished"})': len(usages),
        'sum(bonsaiq_http_responses_total{route="/v1/completions", status="200"})': len(usages),
        "sum(bonsaiq_time_to_first_token_seconds_count)": len(usages),
        "sum(bonsaiq_inter_token_latency_seconds_count)": reply - len(usages),
        "sum(bonsaiq_worker_generation_tokens_total)": reply,
        "sum(bonsaiq_worker_prompt_tokens_total)": prompt - cached,
        "sum(bonsaiq_worker_prefix_cache_hits_total)": cached,
        "sum(bonsaiq_worker_request_queue_time_seconds_count)": len(usages),
        'sum(bonsaiq_worker_jobs_total{outcome="finished"})': len(usages),
        'max(bonsaiq_tenant_share{tenant="default"})': 1,
    }
    assert {expression: value for expression in expected for value in fleet.query(expression)} == expected


@pytest.mark.parametrize("expression", QUERIES.values(), ids=QUERIES)
def test_a_panel_has_data(fleet, usages, expression):
    wait_until(lambda: any(map(math.isfinite, fleet.query(expression))), expression, timeout_s=10, every_s=0.25)


def test_each_variable_has_values(fleet, usages):
    for path in DASHBOARDS:
        for variable in json.loads(path.read_text())["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            matching = {"match[]": series.replace("$namespace", "bonsaiq")}
            assert fleet.prometheus.get(f"/api/v1/label/{label}/values", params=matching).json()["data"], series


def test_alerts_and_the_manual_name_only_metrics_that_exist(fleet, usages):
    scraped = set(fleet.prometheus.get("/api/v1/label/__name__/values").json()["data"])
    assert set(re.findall(r"\bbonsaiq_\w+", (ROOT / "deploy/prometheus/alerts.yml").read_text())) <= scraped
    (group,) = fleet.prometheus.get("/api/v1/rules").json()["data"]["groups"]
    assert {(rule["health"], rule["state"] == "firing") for rule in group["rules"]} == {("ok", False)}

    section = (ROOT / "docs/monitoring.md").read_text().partition("\n## Metrics\n")[2].partition("\n## ")[0]
    described = {name for row in re.findall(r"^\| (`.*?) \|", section, re.M) for name in re.findall(r"`(\w+)`", row)}
    ours = (re.sub(r"^bonsaiq_(worker_)?|_(bucket|count|sum)$", "", name) for name in scraped if "bonsaiq_" in name)
    assert described == {name for name in ours if not name.startswith("process_")}


@pytest.mark.parametrize("kind", ["api", "worker"])
def test_promtool_finds_no_fault_in_a_scrape(fleet, usages, kind):
    targets = fleet.prometheus.get("/api/v1/targets").json()["data"]["activeTargets"]
    url = next(target["scrapeUrl"] for target in targets if target["labels"]["job"] == f"bonsaiq-{kind}")
    text = httpx.get(url, headers={"Authorization": f"Bearer {fleet.checkout.metrics_key}"}, trust_env=False).text
    run(PROMETHEUS / "promtool", "check", "metrics", input=text)


def test_queue_depth_and_a_failover_count_once_with_two_replicas(fleet, usages):
    (scaler,) = (item for item in fleet.checkout.render("overlays/keda") if item["kind"] == "ScaledObject")
    depth = scaler["spec"]["triggers"][0]["metadata"]["query"]
    fleet.wait_for(depth, 0)
    began = time.monotonic()
    for _ in range(5):
        fleet.apis[0].whole("/v1/jobs", **ENDLESS)
    fleet.wait_for(depth, 5)
    fleet.wait_for(QUERIES["service: Jobs waiting: Jobs waiting"], 3)
    fleet.wait_for(QUERIES["service: Workers: Workers"], 2)
    fleet.wait_for(f"{QUERIES['service: Longest wait: Longest wait']} > bool 0", 1)
    assert fleet.query(QUERIES["service: Longest wait: Longest wait"])[0] < time.monotonic() - began
    assert fleet.query('max(bonsaiq_tenant_unserved_seconds{tenant="default"})') == [0]

    fleet.workers[0].process.kill()
    fleet.wait_for(f'max(bonsaiq_lost_workers_total{{model="{SAPLING.stem}"}})', 1)
    fleet.wait_for("max(bonsaiq_failovers_total)", 1)
    fleet.wait_for(QUERIES["service: Workers: Workers"], 1)

    # A worker that leaves in good order is no failover.
    fleet.workers[1].signal(signal.SIGINT)
    fleet.wait_for(QUERIES["service: Jobs waiting: Jobs waiting"], 5)
    fleet.wait_for('min(bonsaiq_tenant_unserved_seconds{tenant="default"}) > bool 0', 1)
    assert fleet.query("max(bonsaiq_lost_workers_total + bonsaiq_failovers_total)") == [2]
    assert fleet.query(depth) == [5]
    assert fleet.query(scaler["spec"]["triggers"][1]["metadata"]["query"])[0] >= 5
