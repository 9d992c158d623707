"""Sends changes as OTLP log events. The SDK's log modules are imported only once there is one to send."""

from __future__ import annotations

import importlib.util
import logging
import re
import threading
from typing import TYPE_CHECKING, Any

from opentelemetry.sdk.resources import Resource

from otel_train.export.otlp import LOGS, OtlpSetupError, otlp_protocol, otlp_setting, setting_up_otlp
from otel_train.export.producer import SCOPE
from otel_train.export.telling.changes import ENDED, OPENED, Change
from otel_train.export.telling.outbox import DeliveryError
from otel_train.model.kinds import CRITICAL, NOTICE, WARNING
from otel_train.model.text import as_label

if TYPE_CHECKING:
    from opentelemetry.sdk.logs import ReadableLogRecord
    from opentelemetry.sdk.logs.export import LogRecordExporter

logger = logging.getLogger("otel_train")

EVENT_NAME = "training.finding"

_SEVERITY_NAMES = {NOTICE: "INFO", WARNING: "WARN", CRITICAL: "ERROR"}
_SDK_LOGGERS = (
    "opentelemetry.exporter.otlp.proto.http.log_exporter",
    "opentelemetry.exporter.otlp.proto.grpc.exporter",
)
# The SDK returns only success or failure. Its log tells a backend that refuses logs from one that is down.
_REFUSAL = r"code: (?:StatusCode\.)?(4(?!29)\d\d|501|UNIMPLEMENTED|UNAUTHENTICATED|PERMISSION_DENIED|NOT_FOUND)"


class LogEvents:
    def __init__(self, resource: Resource, *, reports_problems: bool) -> None:
        self.address = f"otlp {otlp_setting(LOGS, 'ENDPOINT')}"
        self._resource = resource
        self._protocol = otlp_protocol(LOGS)
        self._may_report = reports_problems
        self._exporter: LogRecordExporter | None = None
        self._sender: int | None = None
        self._sdk_message = ""
        with setting_up_otlp():
            module = f"opentelemetry.exporter.otlp.proto.{self._protocol.partition('/')[0]}"
            if not importlib.util.find_spec(module):
                raise ModuleNotFoundError(f"No module named {module!r}")

    def wants(self, change: Change) -> bool:
        return True

    def report(self, problem: str) -> None:
        if self._may_report:
            self._may_report = False
            logger.warning(
                "The OTLP endpoint for logs %s If it takes only metrics, set OTEL_LOGS_EXPORTER=none. "
                "This is logged only once.",
                problem,
            )

    def send(self, change: Change) -> None:
        self._sender, self._sdk_message = threading.get_ident(), ""
        try:
            self._exporter = self._exporter or self._make_exporter()
        except OtlpSetupError as error:
            raise DeliveryError(str(error), is_final=True) from error
        if self._exporter.export([_record(change, self._resource)]).name != "SUCCESS":
            refusal = re.search(_REFUSAL, self._sdk_message)
            raise DeliveryError(f"status {refusal[1]}" if refusal else "the export failed", is_final=bool(refusal))

    def _make_exporter(self) -> LogRecordExporter:
        for name in _SDK_LOGGERS:
            # Ours comes first, since the SDK's own filter hides repeated messages.
            logging.getLogger(name).filters.insert(0, self._intercept)
        with setting_up_otlp():
            if self._protocol == "grpc":
                from opentelemetry.exporter.otlp.proto.grpc import log_exporter as grpc

                return grpc.OTLPLogExporter()
            from opentelemetry.exporter.otlp.proto.http import log_exporter as http

            return http.OTLPLogExporter()

    def _intercept(self, record: logging.LogRecord) -> bool:
        """Keep what the SDK says of our events out of the log. Under gRPC the metrics have the same logger."""
        if threading.get_ident() != self._sender:
            return True
        self._sdk_message = record.getMessage()
        return False


def _record(change: Change, resource: Resource) -> ReadableLogRecord:
    from opentelemetry.logs import LogRecord, SeverityNumber
    from opentelemetry.sdk.logs import ReadableLogRecord

    finding = change.finding
    fields = finding.to_json()
    attributes = {"run": fields.pop("run"), "run_id": fields.pop("run_id"), f"{EVENT_NAME}.event": change.event}
    attributes |= {f"{EVENT_NAME}.{name}": field for name, field in fields.items() if field not in (None, "", [], {})}
    severity = SeverityNumber["INFO" if change.event == ENDED else _SEVERITY_NAMES[finding.severity]]
    happened = {OPENED: finding.since, ENDED: finding.ended}.get(change.event) or change.time
    record = LogRecord(
        timestamp=int(happened * 1e9),
        observed_timestamp=int(change.time * 1e9),
        severity_text=severity.name,
        severity_number=severity,
        body=_encodable("\n".join(change.lines())),
        attributes=_encodable(attributes),
        event_name=EVENT_NAME,
    )
    return ReadableLogRecord(record, resource, SCOPE)


def _encodable(field: Any) -> Any:
    """Return the field without lone surrogates. Protobuf refuses them, and a file's name in a stack can have one."""
    if isinstance(field, dict):
        return {as_label(name): _encodable(item) for name, item in field.items()}
    if isinstance(field, list):
        return list(map(_encodable, field))
    return as_label(field) if isinstance(field, str) else field
