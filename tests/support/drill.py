"""Breaks real demo jobs side by side, and follows each through Prometheus and Alertmanager to a webhook."""

import json
import os
import signal

from otel_train.demo.job import FAULTS
from tests.support.servers import Alertmanager, Prometheus
from tests.support.system import free_port, wait_for

HEALTHY = "healthy"
# Without a cgroup of its own, the leak would endanger the other jobs.
CAN_LEAK = os.access("/sys/fs/cgroup/memory/cgroup.procs", os.W_OK)
KINDS = (HEALTHY, *(fault for fault in FAULTS if CAN_LEAK or fault != "leak"))

_LONGEST_WAIT = 270


class Drill:
    """Each job's run id is its kind."""

    def __init__(self, processes, folder):
        self._folder = folder
        ports = {kind: free_port() for kind in KINDS}
        with Alertmanager(processes, folder) as self._alertmanager:
            prometheus = Prometheus.as_shipped(processes, folder, self._alertmanager, *ports.values())
            self.jobs = {kind: self._start(processes, kind, port) for kind, port in ports.items()}
            try:
                wait_for(self._is_over, _LONGEST_WAIT)
                self.ever_fired = [series["metric"] for series in prometheus.query('ALERTS{alertstate="firing"}[1h]')]
                self.rule_errors = prometheus.rule_errors()
            finally:
                # Only the demo itself can end its ranks, which torchrun puts in sessions of their own.
                for job in self.jobs.values():
                    job.stop(signal.SIGTERM)

    def notifications(self, kind):
        return [note for note in self._alertmanager.notifications if note["groupLabels"].get("run_id") == kind]

    def seconds_to_notify(self, kind):
        struck = json.loads((self._folder / kind / "fault.json").read_text())["time"]
        return self.notifications(kind)[0]["time"] - struck

    def _start(self, processes, kind, port):
        options = ["--steps=400"] if kind == HEALTHY else [f"--fault={kind}", "--fault-step=100"]
        places = f"--port={port}", f"--dir={kind}/state", f"--results={kind}"
        return processes.otel_train("demo", *options, *places, env={"OTEL_TRAIN_RUN_ID": kind})

    def _is_over(self):
        assert not [job.log for job in self.jobs.values() if job.poll()]
        notified = all(self.notifications(kind) for kind in KINDS if kind != HEALTHY)
        return notified and self.jobs[HEALTHY].poll() == 0
