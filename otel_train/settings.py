"""Environment variables that both the training process and the exporter act on."""

from __future__ import annotations

import os
import sys

from otel_train.digests import digest

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 9464
DEFAULT_LINGER = 20.0
DEFAULT_RETAIN = 900.0

DIRECTORY_VARIABLE = "OTEL_TRAIN_DIR"
# Where a pod mounts the volume that it shares with its sidecar.
POD_DIRECTORY = "/run/otel-train"
RUN_VARIABLE, RUN_ID_VARIABLE = "OTEL_TRAIN_RUN", "OTEL_TRAIN_RUN_ID"
HOST_VARIABLE = "OTEL_EXPORTER_PROMETHEUS_HOST"
PORT_VARIABLE = "OTEL_EXPORTER_PROMETHEUS_PORT"
FLOPS_VARIABLE, PEAK_VARIABLE = "OTEL_TRAIN_FLOPS_PER_TOKEN", "OTEL_TRAIN_PEAK_FLOPS"
TOTAL_STEPS_VARIABLE, TOKENS_PER_STEP_VARIABLE = "OTEL_TRAIN_TOTAL_STEPS", "OTEL_TRAIN_TOKENS_PER_STEP"
DISABLE_VARIABLE = "OTEL_TRAIN_DISABLE"
NAN_ORIGIN_VARIABLE = "OTEL_TRAIN_NAN_ORIGIN"
STALL_LIMIT_VARIABLE, MUTE_VARIABLE = "OTEL_TRAIN_STALL_LIMIT", "OTEL_TRAIN_MUTE"
# Set by `otel-train run`, to a folder in which ranks make themselves known.
LAUNCH_VARIABLE = "_OTEL_TRAIN_LAUNCH"
NOTIFY_VARIABLE = "OTEL_TRAIN_NOTIFY"
RECORDS_VARIABLE = "OTEL_TRAIN_RECORDS"
RECORDS_DAYS_VARIABLE, RECORDS_MB_VARIABLE = "OTEL_TRAIN_RECORDS_DAYS", "OTEL_TRAIN_RECORDS_MB"
ENDPOINT_VARIABLES = {
    option: f"OTEL_TRAIN_{option.upper()}"
    for option in ("tls_cert", "tls_key", "tls_client_ca", "token_file", "file_sd", "advertise_host")
}


def variable(name: str) -> str | None:
    """A variable's value. An empty one counts as unset, as the OpenTelemetry specification asks."""
    return os.environ.get(name, "").strip() or None


def is_on(name: str) -> bool:
    return (variable(name) or "0").lower() not in ("0", "false", "no", "off")


def count(name: str) -> int | None:
    """Return a variable's whole number above 0, or None if it is unset. Anything else raises ValueError."""
    text = variable(name)
    if text is not None and not (text.isdecimal() and len(text) < 16 and int(text)):
        raise ValueError(f"{name} is {text!r}. Set it to a whole number above 0.")
    return None if text is None else int(text)


def sdk_disabled() -> bool:
    return (variable("OTEL_SDK_DISABLED") or "").lower() == "true"


def scheduler_job_id() -> str | None:
    return next(filter(None, map(variable, ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"))), None)


def injecting_python() -> str | None:
    """The Python that ran `otel-train inject`, if this process has started from such a copy."""
    return getattr(sys.modules.get("_otel_train_imports"), "injecting_python", None)


def is_instrumented() -> bool:
    """Whether `otel-train run` or an injected copy watches this whole process."""
    return bool(variable(LAUNCH_VARIABLE) or injecting_python())


def sidecars_directory() -> str | None:
    """The sidecar's volume, for a process that lacks the pod's variables, as one that sshd has started does."""
    if variable(DIRECTORY_VARIABLE) or not os.access(POD_DIRECTORY, os.W_OK):
        return None
    return POD_DIRECTORY if os.path.ismount(POD_DIRECTORY) else None


def serving_wanted() -> bool:
    return is_on("OTEL_TRAIN_SERVE") if variable("OTEL_TRAIN_SERVE") else not sidecars_directory()


def listen_address() -> tuple[str, int]:
    port = variable(PORT_VARIABLE) or str(DEFAULT_PORT)
    if not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{PORT_VARIABLE} is {port!r}. Set it to a port from 0 to 65535.")
    return variable(HOST_VARIABLE) or DEFAULT_HOST, int(port)


def notify_urls() -> list[str]:
    return (variable(NOTIFY_VARIABLE) or "").split()


def exporter_fingerprint() -> str:
    """Differs between environments that ask for different exporters. A digest, as OTLP headers hold secrets.

    The receivers of notifications, if there are any, have a digest of their own after a plus sign.
    """
    names = ("OTEL_EXPORTER_", "OTEL_METRIC", "OTEL_LOGS_", RECORDS_VARIABLE, *ENDPOINT_VARIABLES.values())
    wanted = sorted(item for item in os.environ.items() if item[0].startswith(names))
    return "+".join(digest(ascii(part).encode(), 8) for part in (wanted, *filter(None, [notify_urls()])))
