"""Hands each change of the findings to those who asked for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opentelemetry.sdk.resources import Resource

from otel_train import settings
from otel_train.diagnosis.finding import Finding
from otel_train.export.otlp import LOGS, otlp_wanted
from otel_train.export.telling.changes import Change, Changes
from otel_train.export.telling.outbox import Outbox
from otel_train.store.directory import StateDirectory

LAST_MESSAGES_SECONDS = 5.0


class Teller:
    def __init__(self, directory: StateDirectory) -> None:
        self._directory = directory
        self._changes = Changes()
        self._outboxes: list[Outbox] = []
        self._printers: list[Callable[[str], object]] = []

    def add_terminal(self, show: Callable[[str], object]) -> None:
        self._printers.append(show)

    def add_notifications(self, urls: Sequence[str]) -> None:
        """Raises NotifyError for a URL that cannot be used."""
        if urls:
            from otel_train.export.telling.notifications import receivers_of

            self._outboxes += [Outbox(receiver, self._directory) for receiver in receivers_of(urls)]

    def add_log_events(self, resource: Resource, *, reports_problems: bool = True) -> None:
        """Send OTLP log events if the standard variables ask for that. Raises OtlpSetupError."""
        if otlp_wanted(LOGS) and not settings.sdk_disabled():
            from otel_train.export.telling.events import LogEvents

            self._outboxes.append(Outbox(LogEvents(resource, reports_problems=reports_problems), self._directory))

    def close_terminals(self) -> None:
        self._printers.clear()

    def wants_scan(self, now: float) -> bool:
        return bool(self._outboxes or self._printers) and self._changes.is_due(now)

    def held_back(self) -> set[tuple[str, str, str, int]]:
        return self._changes.held_back()

    def tell(self, findings: list[Finding], now: float, *, is_last: bool = False) -> list[Change]:
        """Pass on and return what is new about the findings. This never waits for a receiver."""
        changes = self._changes.update(findings, now, is_last=is_last)
        for outbox in self._outboxes:
            for change in changes:
                outbox.add(change)
            if is_last:
                outbox.hurry()
        for show in self._printers:
            for change in changes:
                if not change.finding.muted:
                    show(change.text)
        return changes

    def wait_for_receivers(self, since: float) -> None:
        """Wait for the last messages, which began to go out at this monotonic time."""
        for outbox in self._outboxes:
            outbox.wait(since + LAST_MESSAGES_SECONDS)
