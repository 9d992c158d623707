"""Where an exporter listens, who may ask it, and where it says so."""

from __future__ import annotations

from dataclasses import dataclass

from otel_train import settings


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    host: str
    port: int
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    token_file: str | None = None
    file_sd: str | None = None
    advertise_host: str | None = None

    @classmethod
    def from_environment(cls, host: str, port: int) -> Endpoint:
        given = {field: settings.variable(name) for field, name in settings.ENDPOINT_VARIABLES.items()}
        return cls(host=host, port=port, **given)
