"""Opens the exporter's port. A rank tries the same, so that it can warn before it starts an exporter."""

from __future__ import annotations

import errno
import socket

from otel_train.settings import HOST_VARIABLE, PORT_VARIABLE


class ListenError(Exception):
    """The address cannot be used. The message names the remedy."""


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=256, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            problem = f"Port {port} on {host} is in use. Choose another with --port or {PORT_VARIABLE}."
        else:
            problem = (
                f"Cannot listen on port {port} of {host}: {error}. "
                f"Check --host and --port, or {HOST_VARIABLE} and {PORT_VARIABLE}."
            )
        raise ListenError(problem) from error
