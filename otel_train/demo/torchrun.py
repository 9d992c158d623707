"""torchrun on one node, with every socket on loopback. Takes torchrun's arguments."""

from __future__ import annotations

import functools
import os
import socket
import sys

from torch.distributed import TCPStore, run  # type: ignore[attr-defined]


def main() -> None:
    # torchrun's store listens on all interfaces, unless this process already has one on that port to share.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    listen = functools.partial(
        TCPStore, "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    try:
        store = listen()
    except NotImplementedError:  # in older versions of torch, only the older store takes a socket
        store = listen(use_libuv=False)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    run.main(["--master-addr=127.0.0.1", f"--master-port={store.port}", *sys.argv[1:]])


if __name__ == "__main__":
    main()
