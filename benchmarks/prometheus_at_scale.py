"""The shipped rules and dashboards on a real Prometheus that holds an hour of a simulated job, and scrapes it."""

import argparse
import json
import math
import re
import signal
import statistics
import string
import subprocess
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.simulated_job import RANKS_PER_NODE, SimulatedJob, real_series, write_constant
from tests.support.dashboards import DASHBOARDS
from tests.support.metrics import Metrics
from tests.support.servers import RULE_FILE, Prometheus
from tests.support.system import ROOT, Processes, wait_for

HOUR, SCRAPE_SECONDS = 3600, 15
VARIABLES = {"run": "gpt", "run_id": "7", "rank": "1", "__rate_interval": "1m"}


def load_an_hour(prometheus, job):
    """Loading takes minutes, so it goes on until it has caught up with the clock."""
    at, all_times = time.time() - HOUR, []
    while times := [one for one in (at + SCRAPE_SECONDS * n for n in range(60)) if one < time.time() - 1]:
        job.write_past(prometheus.url, times)
        at, all_times = times[-1] + SCRAPE_SECONDS, all_times + times
    return all_times


def load_recorded_series(prometheus, times):
    """With their present values. Evaluating the rules for the whole hour would show nothing more."""
    for group in yaml.safe_load(RULE_FILE.read_text())["groups"]:
        for rule in (rule for rule in group["rules"] if rule.get("record", "").startswith("run:")):
            for series in prometheus.get("query", query=rule["expr"], time=times[-1])["result"]:
                labels, recent = {**series["metric"], "__name__": rule["record"]}, times[-230:]
                write_constant(prometheus.url, labels, float(series["value"][1]), recent)


def start_scraping(prometheus, job, folder, rule_files):
    address = f"127.0.0.1:{job.port}"
    targets = [
        {"targets": [address], "labels": {"instance": f"node{node}", "__metrics_path__": f"/{node}"}}
        for node in range(job.nodes)
    ]
    scrape = {"job_name": "training", "scrape_interval": f"{SCRAPE_SECONDS}s", "static_configs": targets}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape], "rule_files": rule_files}))
    prometheus.process.send_signal(signal.SIGHUP)
    wait_for(lambda: len(prometheus.query("up == 1")) == job.nodes, 120)


def cpu_seconds(prometheus):
    return Metrics.fetch(prometheus.url).value("process_cpu_seconds_total")


def time_rules(prometheus, title, seconds):
    taken, deadline, cpu_before = {}, time.monotonic() + seconds, cpu_seconds(prometheus)
    while time.monotonic() < deadline:
        time.sleep(2)
        for group in prometheus.get("rules")["groups"]:
            if group["evaluationTime"]:
                taken.setdefault((group["name"], group["interval"]), {})[group["lastEvaluation"]] = group[
                    "evaluationTime"
                ]
    assert not prometheus.rule_errors(), prometheus.rule_errors()
    print(f"{title}; firing: {sorted({labels['alertname'] for labels in prometheus.firing()})}")
    for (name, interval), times in sorted(taken.items()):
        usual, longest = statistics.median(times.values()), max(times.values())
        print(f"  {name}: {usual:.2f} s, {usual / interval:.1%} of its {interval} s; at most {longest / interval:.1%}")
    print(f"  Prometheus, scraping included: {(cpu_seconds(prometheus) - cpu_before) / seconds:.2f} cores", flush=True)


def time_dashboards(prometheus):
    results = []
    for name, board in DASHBOARDS.items():
        requests = []
        for target in [target for panel in board["panels"] for target in panel["targets"]] + board["annotations"].get(
            "list", []
        ):
            query, now = string.Template(target["expr"]).substitute(VARIABLES), time.time()
            span = {} if target.get("instant") else {"start": now - HOUR, "end": now, "step": SCRAPE_SECONDS}
            requests.append((query, "query_range" if span else "query", {"query": query, **span}))
        for variable in board["templating"]["list"][1:]:
            query = string.Template(variable["query"]).substitute(VARIABLES)
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
            requests.append((query, f"label/{label}/values", {"match[]": series}))
        for query, route, parameters in requests:
            began = time.monotonic()
            prometheus.get(route, **parameters)
            results.append((time.monotonic() - began, name, " ".join(query.split())[:70]))
    seconds, name, query = max(results)
    print(f"The slowest of {len(results)} dashboard queries over an hour: {seconds:.2f} s ({name}: {query})")


def measure(processes, folder, ranks, seconds):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", ROOT / "tests/support/fake_nvml.c"], check=True
    )
    series = real_series(
        processes, {"OTEL_TRAIN_DIR": folder / "state", "OTEL_TRAIN_SERVE": 0, "LD_LIBRARY_PATH": folder}
    )
    job = SimulatedJob(series, ranks, time.time() - 2 * HOUR)
    prometheus = Prometheus(processes, folder, {}, options=["--web.enable-remote-write-receiver"])
    times = load_an_hour(prometheus, job)
    start_scraping(prometheus, job, folder, [])
    load_recorded_series(prometheus, times)
    start_scraping(prometheus, job, folder, [str(RULE_FILE)])
    time.sleep(30)
    time_rules(prometheus, f"{ranks:,} healthy ranks", seconds)
    time_dashboards(prometheus)
    own = Metrics.fetch(prometheus.url)
    stored, resident = own.value("prometheus_tsdb_head_series"), own.value("process_resident_memory_bytes")
    print(f"For each rank: {stored / ranks:.0f} series, {resident / ranks / 2**10:.0f} KiB of Prometheus's memory")
    job.breaks_at = time.time()
    time.sleep(90)
    time_rules(prometheus, "After a NaN and a hang on every rank", seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=120, help="for which the rules are watched, twice")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        processes = Processes(Path(folder))
        try:
            measure(
                processes, Path(folder), math.ceil(arguments.ranks / RANKS_PER_NODE) * RANKS_PER_NODE, arguments.seconds
            )
        finally:
            processes.end_all()


if __name__ == "__main__":
    main()
