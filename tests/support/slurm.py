"""Debian's Slurm with two nodes, on a private network. Its daemons run as root, and jobs as whoever submits them."""

import subprocess
import sys
from pathlib import Path

from tests.support.network import as_user, in_mount_namespace
from tests.support.system import ROOT, wait_for

PACKAGES = ROOT / ".tools/slurm/usr"

CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(10.99.0.1)
AuthType=auth/none
CredType=cred/none
PluginDir={plugins}
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm/%n
SlurmctldPidFile=/run/slurm/ctld.pid
SlurmdPidFile=/run/slurm/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
{nodes}
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, processes, network, folder):
        self._folder = folder
        folder.chmod(0o1777)
        hosts = {name: network.add_host(processes, name) for name in ("node1", "node2")}
        names = "127.0.0.1 localhost\n" + "".join(f"{host.address} {name}\n" for name, host in hosts.items())
        (plugins,) = PACKAGES.glob("lib/*/slurm-wlm")
        nodes = "\n".join(f"NodeName={name} NodeAddr={host.address} CPUs=4" for name, host in hosts.items())
        (folder / "slurm.conf").write_text(CONFIG.format(plugins=plugins, nodes=nodes))
        (folder / "hosts").write_text(names)
        self._env = {
            "SLURM_CONF": folder / "slurm.conf",
            "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
            "PATH": f"{Path(sys.executable).parent}:{PACKAGES / 'bin'}:/usr/bin:/bin:/usr/sbin",
            "GLOO_SOCKET_IFNAME": "eth0",
        }
        # Each in a PID namespace, which takes the jobs with it.
        daemon = [*self.machine(), "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        processes.start(*daemon, PACKAGES / "sbin/slurmctld-wlm", "-D", env=self._env)
        for host in hosts.values():
            slurmd = [PACKAGES / "sbin/slurmd-wlm", "-D", "-d", PACKAGES / "sbin/slurmstepd-wlm"]
            processes.start(*host.prefix, *daemon, "sh", "-c", '"$@"; exit', "sh", *slurmd, env=self._env)
        wait_for(lambda: self.run(0, "sinfo", "--noheader", "--format=%D %T") == "2 idle", 60)

    def machine(self):
        """A prefix for a machine that knows the nodes' names, and has its own /run and /dev/shm."""
        setup = ["mkdir /run/slurm", f"mount --bind {self._folder}/hosts /etc/hosts", "mount -t tmpfs none /dev/shm"]
        return in_mount_namespace(*setup, visible=[self._folder])

    def run(self, uid, *command):
        command = [*self.machine(), *as_user(uid), *map(str, command)]
        result = subprocess.run(command, env=self._env, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()
