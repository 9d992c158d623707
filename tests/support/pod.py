"""Runs a pod's containers as a kubelet would: one network and volume, but each with its own user and PID namespace."""

import os
import re
import signal
import sys
from pathlib import Path

from tests.support.network import as_user, in_mount_namespace
from tests.support.system import ROOT, children_of, wait_for


class Pod:
    def __init__(self, processes, network, manifest, image):
        self._processes = processes
        self._image = image
        self.manifest = manifest
        spec = manifest["spec"]
        self.host = network.add_host(processes, manifest["metadata"]["name"])
        self._trainer, self._sidecar = spec["containers"][0], spec["initContainers"][-1]
        (volume,) = [volume["emptyDir"] for volume in spec["volumes"] if volume["name"] == "otel-train"]
        assert volume["medium"] == "Memory"
        mount = f"mkdir /run/volume && mount -t tmpfs -o size={volume['sizeLimit'].removesuffix('i')} none /run/volume"
        holder = processes.start(*in_mount_namespace(mount, visible=[image.folder]), "sh", "-c", "echo up; exec cat")
        holder.line()
        self._enter = [*self.host.prefix, "nsenter", f"--target={holder.pid}", "--mount", f"--wdns={ROOT}"]

    @property
    def url(self):
        return f"http://{self.host.address}:{self._sidecar['ports'][0]['containerPort']}"

    def start_sidecar(self):
        return self._start(self._sidecar, [*self._image.entry_point, *self._sidecar["args"]], {})

    def start_trainer(self, command=None, hosts=None, **env):
        """Under a shell, since PID 1 cannot kill itself. `hosts` stands in for the cluster's DNS."""
        command = command or self._trainer["command"]
        for name, address in (hosts or {}).items():
            command = [part.replace(name, address) for part in command]
        return self._start(self._trainer, ["sh", "-c", '"$@"; exit $?', "sh", *command], env)

    def run_python(self, code):
        return self.start_trainer([sys.executable, "-u", "-c", f"from otel_train import Run\n{code}"])

    def _start(self, container, command, more_env):
        security = {**self.manifest["spec"].get("securityContext", {}), **container["securityContext"]}
        env = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "USER": "user", **more_env}
        env |= {variable["name"]: self._value(variable) for variable in container.get("env", [])}
        command = [re.sub(r"\$\((\w+)\)", lambda match: str(env[match[1]]), part) for part in command]
        (path,) = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == "otel-train"]
        setup = [f"mkdir -p {path}", f"mount --bind /run/volume {path}", "mount -t tmpfs none /dev/shm", "umask 077"]
        if security.get("readOnlyRootFilesystem"):
            setup += ["mount -o remount,bind,ro /", "mount -o remount,bind,ro /run"]
        return self._processes.start(
            *self._enter,
            *("unshare", "--pid", "--fork", "--kill-child", "--mount-proc"),
            *("sh", "-ec", "\n".join([*setup, 'exec "$@"']), "sh"),
            *as_user(security["runAsUser"]),
            *("env", "-i", *(f"{name}={value}" for name, value in env.items())),
            *command,
        )

    def _value(self, variable):
        if "value" in variable:
            return variable["value"]
        label = re.fullmatch(r"metadata.labels\['(.+)'\]", variable["valueFrom"]["fieldRef"]["fieldPath"])[1]
        return self.manifest["metadata"]["labels"][label]


def signal_container(container, number=signal.SIGTERM):
    (first_process,) = wait_for(lambda: children_of(container.pid))
    os.kill(first_process, number)
