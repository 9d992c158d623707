"""Starts a real kernel, runs each line of standard input in it as a cell in JSON, and prints how that ended."""

import json
import sys

from jupyter_client import KernelManager

# A socket file needs no network, and its path must be short.
manager = KernelManager(transport="ipc", ip="kernel")
manager.start_kernel()
client = manager.client()
client.start_channels()
client.wait_for_ready(120)
for line in sys.stdin:
    print(client.execute_interactive(json.loads(line), output_hook=lambda _: None)["content"]["status"], flush=True)
client.stop_channels()
manager.shutdown_kernel()
