"""Opens the exporter's port. A rank tries the same, so that it can warn before it starts an exporter."""

from __future__ import annotations

import errno
import socket

from otel_train.settings import HOST_VARIABLE, PORT_VARIABLE


class ListenError(Exception):
    """The endpoint cannot be set up. The message names the remedy."""


def listen(host: str, port: int) -> socket.socket:
    """The host `::` is every address, of IPv4 too, and of that alone on a machine without IPv6."""
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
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
