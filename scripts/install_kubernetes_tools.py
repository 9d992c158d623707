"""Installs Kubernetes's servers and tools from conda-forge into the folder that is given."""

import asyncio
import sys
from pathlib import Path

import rattler

PACKAGES = (
    "kubernetes-server 1.34.*",
    "kubernetes-client 1.34.*",
    "kubernetes-helm",
    "etcd",
    "docker-compose",
    "prometheus",  # Debian's has no Kubernetes discovery
)


async def install(prefix):
    records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


asyncio.run(install(Path(sys.argv[1])))
