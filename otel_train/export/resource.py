"""The OpenTelemetry resource of an exporter."""

from __future__ import annotations

import socket
import uuid

from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from otel_train.store.directory import StateDirectory


def exporter_resource(directory: StateDirectory) -> Resource:
    # The SDK's random instance id would start new series whenever the exporter restarts.
    host = socket.gethostname()
    instance = uuid.uuid5(uuid.NAMESPACE_URL, ascii(f"file://{host}{directory.path}"))
    defaults = {"service.name": "otel-train", "service.instance.id": str(instance), "host.name": host}
    return Resource.create(defaults).merge(OTELResourceDetector().detect())
