"""The exporter's routes: `/metrics`, `/healthz`, and the status page at `/` with its `/status.json`."""

from __future__ import annotations

import gzip
import json
import logging
import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client.exposition import choose_encoder, gzip_accepted

from otel_train.export.history import History
from otel_train.export.page import status_page
from otel_train.export.prometheus import PrometheusReader
from otel_train.export.status import node_status
from otel_train.store.scanner import Scan, Scanner

logger = logging.getLogger("otel_train")


class MetricsServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(
        self,
        listener: socket.socket,
        scanner: Scanner,
        reader: PrometheusReader,
        history: History,
        on_scraped: Callable[[Scan], None],
    ) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.scanner = scanner
        self.reader = reader
        self.history = history
        self.on_scraped = on_scraped
        threading.Thread(target=self.serve_forever, args=(0.2,), name="otel-train-http", daemon=True).start()

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A client that hangs up is not our fault, and should not fill the log.
        if not isinstance(sys.exc_info()[1], OSError):
            logger.exception("A request failed.")


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 30  # an idle client must not keep its thread

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/":
            self._reply(HTTPStatus.OK, status_page().html, "text/html; charset=utf-8")
        elif path not in ("/metrics", "/healthz", "/status.json"):
            self._reply(HTTPStatus.NOT_FOUND, b"Not found. The metrics are at /metrics.\n")
        elif (scan := self._scan()) is None:
            return
        elif path == "/healthz":
            self._reply(HTTPStatus.OK, b"ok\n")
        elif path == "/status.json":
            self._send_status(scan)
        else:
            self._send_metrics(scan)

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *args: Any) -> None:
        """One line for each scrape would be noise."""

    def _scan(self) -> Scan | None:
        try:
            return self.server.scanner.scan()
        except OSError as error:
            problem = f"Cannot read the state directory: {error}\n"
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, problem.encode(errors="replace"))
            return None

    def _send_status(self, scan: Scan) -> None:
        self.server.history.record(scan)
        status = {**node_status(scan), "curves": self.server.history.as_json()}
        self._reply(HTTPStatus.OK, json.dumps(status).encode(), "application/json")

    def _send_metrics(self, scan: Scan) -> None:
        encode, content_type = choose_encoder(self.headers.get("Accept", ""))
        self._reply(HTTPStatus.OK, encode(self.server.reader.expose(scan)), content_type)
        if self.command == "GET":
            self.server.on_scraped(scan)

    def _reply(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        if gzip_accepted(self.headers.get("Accept-Encoding", "")):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", status_page().content_security_policy)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
