"""TLS, client certificates and a token. Their files are read again when they change, since jobs outlive them."""

from __future__ import annotations

import base64
import hmac
import logging
import os
import socket
import ssl
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from otel_train.export.endpoint import Endpoint
from otel_train.listening import ListenError

logger = logging.getLogger("otel_train")

Loaded = TypeVar("Loaded")


class Access:
    def __init__(self, endpoint: Endpoint) -> None:
        cert, key, client_ca = endpoint.tls_cert, endpoint.tls_key, endpoint.tls_client_ca
        if (key or client_ca) and not cert:
            raise ListenError("--tls-key and --tls-client-ca need --tls-cert, the exporter's own certificate.")
        tls_files = [path for path in (cert, key, client_ca) if path]
        self._tls = _FromFiles(lambda: _tls_context(cert, key, client_ca), *tls_files) if cert else None
        token_file = endpoint.token_file
        self._token = _FromFiles(lambda: _read_token(token_file), token_file) if token_file else None
        self.admits_anyone = not (token_file or client_ca)
        self.scheme = "https" if cert else "http"

    def secure(self, connection: socket.socket) -> socket.socket:
        return self._tls.current().wrap_socket(connection, server_side=True) if self._tls else connection

    def allows(self, authorization: str) -> bool:
        """Whether the header has the token. A browser cannot send a bearer token, so any user's password may be it."""
        if not self._token:
            return True
        scheme, _, credentials = authorization.strip().partition(" ")
        given = credentials.strip().encode("latin-1", "replace")
        if scheme.lower() == "basic":
            try:
                given = base64.b64decode(given).partition(b":")[2]
            except ValueError:
                return False
        return scheme.lower() in ("basic", "bearer") and hmac.compare_digest(given, self._token.current())


class _FromFiles(Generic[Loaded]):
    """What `load` last made of the files. Amid a renewal they may not fit together, and then the old one serves on."""

    def __init__(self, load: Callable[[], Loaded], *paths: str) -> None:
        self._load = load
        self._paths = paths
        self._lock = threading.Lock()
        self._versions = list(map(_version, paths))
        self._loaded = load()

    def current(self) -> Loaded:
        with self._lock:
            if (versions := list(map(_version, self._paths))) != self._versions:
                self._versions = versions
                try:
                    self._loaded = self._load()
                except ListenError as error:
                    logger.warning("%s The earlier version stays in use.", error)
            return self._loaded


def _version(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


def _tls_context(cert: str, key: str | None, client_ca: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password=b"")  # or OpenSSL would ask on the terminal
    except OSError as error:
        raise ListenError(
            f"Cannot use the certificate {cert} with the key in {key or cert} ({error.strerror}). "
            "--tls-cert and --tls-key must name a matching pair in PEM, with no passphrase."
        ) from error
    if client_ca:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(client_ca)
        except OSError as error:
            raise ListenError(f"Cannot use {client_ca} as --tls-client-ca ({error.strerror}).") from error
    return context


def _read_token(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            token = file.read().removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise ListenError(f"Cannot read the token file {path} ({error.strerror}).") from error
    if not token or not token.isascii() or not token.decode().isprintable():
        raise ListenError(f"The token file {path} must hold one line of ASCII text.")
    return token
