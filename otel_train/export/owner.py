"""Tells whether a client is the exporter's own user, for whom alone the records are."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import struct


def is_own_user(connection: socket.socket) -> bool:
    """Look for the client's end among this machine's sockets. An ssh tunnel's end belongs to the user who opened it."""
    ends = [_plain(*end[:2]) for end in (connection.getpeername(), connection.getsockname())]
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as lines:
            for fields in map(str.split, lines):
                is_established = fields[3] == "01" and fields[1].endswith(f":{ends[0][1]:04X}")
                if is_established and list(map(_parse, fields[1:3])) == ends:
                    return int(fields[7]) == os.geteuid()
    return False


def _parse(text: str) -> tuple[str, int]:
    """Parse an address of /proc/net/tcp, which the kernel prints as 32-bit words in the machine's byte order."""
    address, _, port = text.partition(":")
    words = [int(address[start : start + 8], 16) for start in range(0, len(address), 8)]
    return _plain(struct.pack(f"={len(words)}I", *words), int(port, 16))


def _plain(host: str | bytes, port: int) -> tuple[str, int]:
    address = ipaddress.ip_address(host)
    return str(getattr(address, "ipv4_mapped", None) or address), port
