"""The exporter's routes: `/metrics`, `/healthz`, `/status.json`, and the page at `/` with its data."""

from __future__ import annotations

import gzip
import json
import logging
import socket
import socketserver
import ssl
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl

from prometheus_client.exposition import choose_encoder, gzip_accepted

from otel_train.diagnosis.finding import Finding
from otel_train.export.access import Access
from otel_train.export.judge import Judge
from otel_train.export.owner import is_own_user
from otel_train.export.page import status_page
from otel_train.export.prometheus import PrometheusReader
from otel_train.export.scrapers import Scrapers
from otel_train.export.shelf import Shelf
from otel_train.export.status import status_of
from otel_train.export.status_curves import status_curves
from otel_train.records.keeper import Keeper
from otel_train.store.scanner import Scan, Scanner
from otel_train.store.view import RankView
from otel_train.store.viewing import views_of

logger = logging.getLogger("otel_train")

# An idle client must not keep its thread.
_IDLE_SECONDS = 30
# These tell apart the scrapers that share an address, as they do behind a service mesh.
_SCRAPER_HEADERS = ("User-Agent", "X-Prometheus-Scrape-Timeout-Seconds")


class MetricsServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(
        self,
        listener: socket.socket,
        access: Access,
        scanner: Scanner,
        reader: PrometheusReader,
        keeper: Keeper,
        scrapers: Scrapers,
        judge: Judge,
    ) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.scanner = scanner
        self.reader = reader
        self.keeper = keeper
        self.shelf = Shelf(keeper)
        self.scrapers = scrapers
        self.judge = judge
        self.access = access
        self.otlp_failed = False
        self._refusals: set[str] = set()
        threading.Thread(target=self.serve_forever, args=(0.2,), name="otel-train-http", daemon=True).start()

    def address(self, host: str | None = None) -> str:
        """Host and port for a client. By default the host is the one we listen on, or if that is any, our name."""
        bound, port = self.socket.getsockname()[:2]
        host = (host or (socket.gethostname() if bound in ("::", "0.0.0.0") else bound)).strip("[]")
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def finish_request(self, request: Any, client_address: Any) -> None:
        # The handshake is here, in the request's thread, where a slow client holds up no other.
        request.settimeout(_IDLE_SECONDS)
        with self.access.secure(request) as connection:
            super().finish_request(connection, client_address)

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A client's faults should not fill the log.
        error = sys.exc_info()[1]
        if isinstance(error, ssl.SSLError) and error.reason and error.reason not in self._refusals:
            self._refusals.add(error.reason)
            logger.warning("TLS with %s failed: %s.", client_address[0], error.reason)
        elif not isinstance(error, OSError):
            logger.exception("A request failed.")


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        # Probes have no token, and this route tells nothing about a job.
        if path != "/healthz" and not self.server.access.allows(self.headers.get("Authorization", "")):
            self._reply(HTTPStatus.UNAUTHORIZED, b"Send the token as a bearer token, or as any user's password.\n")
        elif path == "/":
            self._reply(HTTPStatus.OK, status_page().html, "text/html; charset=utf-8")
        elif path not in ("/metrics", "/healthz", "/status.json", "/runs.json", "/report.json"):
            self._reply(HTTPStatus.NOT_FOUND, b"Not found. The metrics are at /metrics.\n")
        elif (scan := self._scan()) is None:
            return
        elif path == "/healthz":
            self._send_health(scan)
        elif path == "/status.json":
            self._send_status(scan)
        elif path == "/runs.json":
            self._send_runs(scan)
        elif path == "/report.json":
            self._send_report(scan)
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

    def _send_health(self, scan: Scan) -> None:
        self.server.reader.expose(scan)  # what would break a scrape must break this too
        skipped = ", ".join(f"{count} {reason}" for reason, count in scan.skipped.items() if count)
        if self.server.otlp_failed:
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, b"OTLP is off, as its settings are bad. The log says why.\n")
        elif skipped and not scan.ranks:
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, f"Every rank file is skipped: {skipped}\n".encode())
        else:
            self._reply(HTTPStatus.OK, f"ok, but skipping rank files: {skipped}\n".encode() if skipped else b"ok\n")

    def _send_status(self, scan: Scan) -> None:
        status = status_of(scan, *self._catch_up(scan))
        self._send_json({**status, "curves": list(status_curves(self.server.keeper))})

    def _send_runs(self, scan: Scan) -> None:
        self._catch_up(scan)
        runs = self.server.shelf.runs(scan.time, with_ended=self._may_see_records())
        self._send_json({"time": scan.time, "files_skipped": sum(scan.skipped.values()), "runs": runs})

    def _send_report(self, scan: Scan) -> None:
        self._catch_up(scan)
        query = dict(parse_qsl(self.path.partition("?")[2]))
        report = self.server.shelf.report(
            query.get("run", ""), scan.time, with_curves=query.get("curves") != "0", with_ended=self._may_see_records()
        )
        if report:
            self._send_json(report)
        else:
            self._reply(HTTPStatus.NOT_FOUND, b"There is no such run. runs.json lists the ids.\n")

    def _catch_up(self, scan: Scan) -> tuple[list[RankView], list[Finding]]:
        """Judge the scan and extend the curves with it, so that the reply is not older than the request."""
        views, judge = views_of(scan), self.server.judge
        findings = judge.update(views, scan.time)
        self.server.keeper.note(scan.ranks, views, scan.time, judge.verdicts())
        return views, findings

    def _may_see_records(self) -> bool:
        """Whether the client may see ended runs, which takes a token, a client certificate or being our own user."""
        return bool(self.server.keeper.records) and (
            not self.server.access.admits_anyone or is_own_user(self.connection)
        )

    def _send_json(self, content: object) -> None:
        self._reply(HTTPStatus.OK, json.dumps(content).encode(), "application/json")

    def _send_metrics(self, scan: Scan) -> None:
        encode, content_type = choose_encoder(self.headers.get("Accept", ""))
        self._reply(HTTPStatus.OK, encode(self.server.reader.expose(scan)), content_type)
        if self.command == "GET":
            self.server.scrapers.note((self.client_address[0], *map(self.headers.get, _SCRAPER_HEADERS)), scan)

    def _reply(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", 'Basic realm="otel_train"')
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
