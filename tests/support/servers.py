"""Real Prometheus and Alertmanager, on loopback."""

import http.server
import json
import shutil
import subprocess
import threading
import time
import urllib.error
import urllib.parse
import urllib.request

import yaml

from tests.support.metrics import open_url
from tests.support.system import ROOT, free_port, wait_for

RULE_FILE = ROOT / "deploy/prometheus/rules.yml"


def assert_promtool_accepts(text):
    result = subprocess.run(["promtool", "check", "metrics"], input=text.encode(), capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def _targets(*ports):
    return [{"targets": [f"127.0.0.1:{port}" for port in ports]}]


class Prometheus:
    def __init__(self, processes, folder, config, program="prometheus", prefix=(), options=()):
        (folder / "prometheus.yml").write_text(json.dumps(config))
        self._address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self._address}"
        self.process = processes.start(
            *prefix,
            program,
            *options,
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'tsdb'}",
            f"--web.listen-address={self._address}",
        )
        wait_for(lambda: open_url(f"{self.url}/-/ready").read())

    @classmethod
    def scraping(cls, processes, folder, *ports, **config):
        """Scrapes each second."""
        scrape = {"job_name": "training", "scrape_interval": "1s", "static_configs": _targets(*ports)}
        return cls(processes, folder, {"scrape_configs": [scrape], **config})

    @classmethod
    def as_shipped(cls, processes, folder, alertmanager, *ports):
        """Only the addresses differ from deploy/prometheus."""
        config = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())
        config["scrape_configs"][0]["static_configs"] = _targets(*ports)
        config["alerting"]["alertmanagers"][0]["static_configs"] = _targets(alertmanager.port)
        shutil.copy(RULE_FILE, folder)
        return cls(processes, folder, config)

    def get(self, route, **parameters):
        try:
            with open_url(f"{self.url}/api/v1/{route}?{urllib.parse.urlencode(parameters)}") as reply:
                return json.load(reply)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{error.read().decode()}\n{parameters}") from None

    def query(self, promql):
        return self.get("query", query=promql)["result"]

    def by_rank(self, promql):
        result = self.query(promql)
        values = {int(series["metric"]["rank"]): float(series["value"][1]) for series in result}
        assert len(values) == len(result), result
        return values

    def firing(self):
        return [series["metric"] for series in self.query('ALERTS{alertstate="firing"}')]

    def rule_errors(self):
        rules = [rule for group in self.get("rules")["groups"] for rule in group["rules"]]
        assert rules
        return {rule["name"]: rule["lastError"] for rule in rules if rule.get("lastError")}


class Alertmanager:
    """The shipped configuration, with a webhook that keeps each notification and the time at which it came."""

    def __init__(self, processes, folder, **route):
        self.notifications = []
        self.port = free_port()
        self._webhook = self._start_webhook()
        config = yaml.safe_load((ROOT / "deploy/alertmanager/alertmanager.yml").read_text())
        config["route"].update(route)
        config["receivers"][0]["webhook_configs"] = [{"url": f"http://127.0.0.1:{self._webhook.server_port}"}]
        (folder / "alertmanager.yml").write_text(json.dumps(config))
        process = processes.start(
            shutil.which("alertmanager") or "prometheus-alertmanager",
            f"--config.file={folder / 'alertmanager.yml'}",
            f"--storage.path={folder / 'alertmanager'}",
            f"--web.listen-address=127.0.0.1:{self.port}",
            "--cluster.listen-address=",
        )
        wait_for(lambda: process.poll() is not None or open_url(f"http://127.0.0.1:{self.port}/-/ready").read())
        assert process.poll() is None, process.log

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._webhook.shutdown()
        self._webhook.server_close()

    def send(self, *alerts):
        body = json.dumps([{"labels": labels} for labels in alerts]).encode()
        url = f"http://127.0.0.1:{self.port}/api/v2/alerts"
        open_url(urllib.request.Request(url, body, {"Content-Type": "application/json"})).close()

    def _start_webhook(self):
        notifications = self.notifications

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                notifications.append({**body, "time": time.time()})
                self.send_response(204)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return server
