"""The compose file and the systemd unit. With no engine and no systemd to run them, their commands run directly."""

import json
import re
import shutil
import sys
from pathlib import Path

import yaml

from tests.support.kubernetes import run
from tests.support.metrics import Metrics, open_url
from tests.support.network import as_user, in_mount_namespace
from tests.support.system import ROOT, wait_for

UNIT = ROOT / "deploy/systemd/otel-train@.service"


def services():
    return json.loads(
        run("docker-compose", "-f", ROOT / "deploy/compose/compose.yaml", "config", "--format=json").stdout
    )["services"]


def test_grafana_finds_its_dashboards_and_data_source():
    grafana = services()["grafana"]
    mounts = {mount["target"]: Path(mount["source"]) for mount in grafana["volumes"] if mount["type"] == "bind"}

    def provisioned(kind):
        (file,) = mounts[f"/etc/grafana/provisioning/{kind}"].iterdir()
        return yaml.safe_load(file.read_text())

    folder = provisioned("dashboards")["providers"][0]["options"]["path"]
    home = Path(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (mounts[folder] / home.relative_to(folder)).is_file()
    url = grafana["environment"][provisioned("datasources")["datasources"][0]["url"].removeprefix("$")]
    assert f"--web.listen-address={url.removeprefix('http://')}" in services()["prometheus"]["command"]


def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "otel-train@daemon.service"
    unit.write_text(UNIT.read_text().replace("/opt/otel-train/bin", str(Path(sys.executable).parent)))

    assert run("systemd-analyze", "verify", unit).stderr == ""


def test_a_users_failed_job_reaches_alertmanager_with_no_settings(network, processes, tmp_path):
    programs = {"prometheus": "prometheus", "alertmanager": shutil.which("alertmanager") or "prometheus-alertmanager"}
    for name, program in programs.items():
        service = services()[name]
        command = service["command"]
        for mount in service["volumes"]:
            source = mount["source"] if mount["type"] == "bind" else tmp_path / mount["source"]
            command = [part.replace(f"={mount['target']}", f"={source}") for part in command]
        processes.start(program, *command)

    start = re.search(r"^ExecStart=/opt/otel-train/bin/(.*)$", UNIT.read_text(), re.MULTILINE)[1]
    job = "python -c 'import otel_train; otel_train.Run(\"mine\"); 1 / 0'"
    machine = in_mount_namespace("mount -t tmpfs none /dev/shm", "mount -o remount,bind,ro /")
    session = f"{start} & read _; {job}; wait"
    user = processes.start(
        *machine, *as_user(65534), "env", "-i", f"PATH={Path(sys.executable).parent}", "/bin/sh", "-c", session
    )
    wait_for(lambda: Metrics.fetch("http://127.0.0.1:9464"))
    user.go_on()

    (alert,) = wait_for(lambda: json.load(open_url("http://127.0.0.1:9093/api/v2/alerts")), 90)
    assert [alert["labels"][name] for name in ("alertname", "run", "type")] == [
        "TrainingRankFailed",
        "mine",
        "ZeroDivisionError",
    ]
