"""One launch, from its start to the last scrape."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import resource
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass

from otel_train import catalog, settings
from otel_train.export.address import served_at
from otel_train.export.otlp import OtlpPush, OtlpSetupError, otlp_wanted
from otel_train.export.resource import exporter_resource
from otel_train.export.telling.teller import Teller
from otel_train.launcher import signals
from otel_train.launcher.attempts import record_command_end
from otel_train.launcher.command import environment_for_job, start_like_a_shell
from otel_train.launcher.output import Output
from otel_train.launcher.ranks import LaunchedRanks, has_left_the_end_open
from otel_train.launcher.reading import Reading
from otel_train.launcher.stopper import Stopper
from otel_train.launcher.summary import summary_lines
from otel_train.launcher.transcript import Transcript
from otel_train.launcher.watch import Watch
from otel_train.logs.logbook import LogOptions
from otel_train.model.endings import COMPLETED, TERMINATED, Ending
from otel_train.model.text import for_terminal
from otel_train.model.warnings import Warnings
from otel_train.recording.background.autostart import Autostart
from otel_train.recording.identity.identify import identify
from otel_train.records.folder import report_command
from otel_train.records.keeper import Keeper
from otel_train.store import presence
from otel_train.store.directory import StateDirectory
from otel_train.store.scanner import Scanner

_CHECK_SECONDS = 1.0
_STACK_SECONDS = 10.0
_STOPPED_STATUS = 1
_MAX_REPORTED = 8


@dataclass(frozen=True, kw_only=True)
class Reactions:
    """What the launcher does about findings."""

    teller: Teller
    is_quiet: bool
    stop_on: tuple[str, ...]
    stop_grace: float
    records: str | None


class Launch:
    def __init__(
        self,
        command: Sequence[str],
        folder: str,
        directory: StateDirectory,
        options: LogOptions,
        reactions: Reactions,
        blocked: signals.BlockedSignals,
    ) -> None:
        self._command = command
        self._folder = folder
        self._directory = directory
        self._blocked = blocked
        self._warnings = Warnings()
        self._key = identify(options.name, options.run_id, None, script=_script_in(command)).key
        self._ranks = LaunchedRanks(folder)
        records = not settings.sdk_disabled()
        self._output = Output(self._warnings.once, is_read=records)
        transcript = Transcript(self._key, directory, options) if records else None
        self._reading = Reading(self._output, self._ranks, transcript, options.formats)
        serves = records and settings.serving_wanted()
        self._autostart = Autostart(directory, self._key.run_id, self._warnings) if serves else None
        self._next_stacks = 0.0
        self._reactions = reactions
        self._console = self._output.console
        self._keeper = Keeper(directory, reactions.records, command) if reactions.records else None
        self._watch = Watch(self._ranks, directory, reactions.teller, self._keeper, reactions.stop_on, self._warnings)
        self._stopper: Stopper | None = None
        self._owes_address = records and not reactions.is_quiet
        logging.getLogger().addHandler(self._console)
        if not reactions.is_quiet:
            reactions.teller.add_terminal(self._console.say)
        if serves:
            # The exporter sends these too and reports any trouble, but in a container it ends with us.
            with contextlib.suppress(OtlpSetupError):
                reactions.teller.add_log_events(exporter_resource(directory), reports_problems=False)

    def run(self, linger: float) -> int:
        """Returns the command's status, which is negative if a signal ended it."""
        try:
            return self._run(linger)
        finally:
            self._console.drain()

    def _run(self, linger: float) -> int:
        began = time.monotonic()
        self._run_periodic_checks()
        forwarder = signals.Forwarder(self._output.channel, self._output.relay.pid)
        try:
            job = start_like_a_shell(self._start, self._command)
        except OSError as error:
            self._console.say(f"otel-train: cannot run {self._command[0]}: {error.strerror}")
            return 127 if error.errno == errno.ENOENT else 126
        finally:
            self._output.hand_over()
        self._watch.start()
        status, usage = self._wait_for(job, forwarder)
        seconds = time.monotonic() - began
        try:
            while self._stopper and not self._stopper.is_done:
                self._read_output()
                self._stopper.advance()
            self._watch.pause()
            self._output.finish()
            self._run_periodic_checks()
            while not self._output.has_ended:
                self._read_output()
            self._read_output(is_last=True)
            forwarder.note_last_signals()
            if _ending_of(status).reason and not self._stopper and not forwarder.was_asked_to_stop:
                self._ranks.note_job_failure()
            self._conclude(job.pid, status, seconds, usage.ru_maxrss * 1024)
            self._linger(linger)
        except Exception as error:
            self._warnings.unexpected(error)
        # A job that ends by itself before we can stop it must not pass for a success either.
        return _STOPPED_STATUS if self._stopper or (self._watch.reason_to_stop and not status) else status

    def _start(self, command: Sequence[str]) -> subprocess.Popen[bytes]:
        streams = self._output.for_job
        return subprocess.Popen(
            command,
            stdout=streams.get(1),
            stderr=streams.get(2),
            env=environment_for_job(self._folder, self._output.watched_output),
            close_fds=False,  # MPI and others hand the job open descriptors.
            preexec_fn=self._blocked.restore,
        )

    def _wait_for(
        self, job: subprocess.Popen[bytes], forwarder: signals.Forwarder
    ) -> tuple[int, resource.struct_rusage]:
        next_checks = 0.0
        while True:
            # We wait for any child, since as PID 1 we inherit the orphans.
            pid, status, usage = os.wait4(-1, os.WNOHANG)
            if pid == job.pid:
                job.returncode = os.waitstatus_to_exitcode(status)
                forwarder.pass_on(job.pid, ask_anyway=False, has_ended=True)
                return job.returncode, usage
            if pid:
                continue
            self._read_output()
            is_due = time.monotonic() >= next_checks
            forwarder.stop_with(job.pid)
            forwarder.pass_on(job.pid, ask_anyway=is_due)
            if is_due:
                next_checks = time.monotonic() + _CHECK_SECONDS
                self._run_periodic_checks()
            elif self._reading.transcript:
                self._ranks.look()  # The record should have a quick job's first steps too.
            self._stop_if_asked(job.pid)

    def _stop_if_asked(self, job: int) -> None:
        if not (finding := self._watch.reason_to_stop):
            return
        try:
            if not self._stopper:
                grace = self._reactions.stop_grace
                self._stopper = Stopper(job, self._folder, self._directory, grace)
                why = f"otel-train: stopping the job (--stop-on {finding.kind}): {for_terminal(finding.summary)}"
                self._console.say(f"{why}\n  It gets SIGTERM now, and what is left of it in {grace:g} s gets SIGKILL.")
            self._stopper.advance()
        except Exception as error:
            self._warnings.unexpected(error)

    def _read_output(self, *, is_last: bool = False) -> None:
        try:
            self._reading.finish() if is_last else self._reading.read()
        except Exception as error:
            self._warnings.unexpected(error)

    def _run_periodic_checks(self) -> None:
        try:
            if self._autostart:
                with contextlib.suppress(OSError):  # The ranks report that.
                    self._directory.create()
                self._autostart.keep_running()
            if self._owes_address and (url := served_at(self._directory)):
                self._owes_address = False
                self._console.say(for_terminal(f"otel-train: the status page is at {url}/"))
            if self._reading.transcript and self._ranks.look():
                self._ranks.stand_in([])
                self._reading.transcript.withdraw()
                self._reading.transcript = None
            if self._reading.transcript:
                self._reading.transcript.publish()
                self._ranks.stand_in(self._reading.transcript.paths)
            elif self._ranks.look() and time.monotonic() >= self._next_stacks:
                self._next_stacks = time.monotonic() + _STACK_SECONDS
                self._ranks.request_stacks()
        except Exception as error:
            self._warnings.unexpected(error)

    def _conclude(self, process: int, status: int, seconds: float, peak_resident: float) -> None:
        ending = TERMINATED if self._stopper else _ending_of(status)
        if self._reading.transcript:
            self._reading.transcript.end(ending)
            self._ranks.stand_in(self._reading.transcript.paths)
        if ending.reason:
            self._ranks.note_exit(process, status)
        ranks = self._ranks.snapshots()
        outcome = {catalog.COMPLETE: "finished", catalog.TERMINATED: "was stopped"}.get(ending.state)
        outcome = outcome or f"failed ({ending.message.lower()})"
        if ranks and all(map(has_left_the_end_open, ranks)):
            last = max(ranks, key=lambda rank: rank.heartbeat)
            with contextlib.suppress(OSError):  # The summary still tells of it.
                self._ranks.add(record_command_end(self._directory, last.attempt.key, ending, time.time()))
            if ending.reason:
                outcome = f"completed on every rank, but its command {outcome}"
        elif ending.state == catalog.FAILED and ranks and all(rank.state == catalog.TERMINATED for rank in ranks):
            outcome = f"was stopped ({ending.message.lower()})"
        self._watch.finish()
        if reason := self._watch.reason_to_stop:
            how = "was killed" if self._stopper and self._stopper.has_killed else "was stopped"
            flag = f"--stop-on {reason.kind}"
            outcome = f"{how} by otel-train ({flag})" if self._stopper else f"{outcome}, but fails for {flag},"
        lines = summary_lines(ranks, outcome, seconds, peak_resident, time.time(), self._watch.findings)
        if self._keeper and self._keeper.records and (recorded := self._keeper.close()):
            lines.append(for_terminal(f"  report: {report_command(self._keeper.records, recorded[-_MAX_REPORTED:])}"))
        self._console.say("\n".join(lines), amid_job=False)
        self._console.write_waiting(at_once=True)

    def _linger(self, seconds: float) -> None:
        """Wait until the job's end has been exported, since in a container the exporter ends with us."""
        ended, began = time.time(), time.monotonic()
        signals.received()
        if self._autostart and otlp_wanted():
            with contextlib.suppress(OtlpSetupError):  # The exporter reports that.
                OtlpPush(Scanner(self._directory), exporter_resource(self._directory)).close()
        self._reactions.teller.wait_for_receivers(began)
        scraped = presence.read_scrapes(self._directory)
        if not seconds or not scraped or ended - scraped.latest > presence.SCRAPER_LIFETIME:
            return
        self._console.say(f"otel-train: waiting up to {seconds:g} s for the last scrape")
        self._console.write_waiting(at_once=True)
        while time.monotonic() < began + seconds and signal.SIGINT not in dict(signals.received()):
            if (scraped := presence.read_scrapes(self._directory)) and scraped.by_all >= ended:
                return
            time.sleep(0.1)


def _ending_of(status: int) -> Ending:
    # A shell reports its child's signal as 128 more.
    number = -status if status < 0 else status - 128
    if status == 0:
        return COMPLETED
    if number in signals.ASKING_TO_STOP:
        return TERMINATED
    if status < 0 or number in (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
        return Ending(catalog.KILLED, catalog.KILLED, "", f"Signal {number}")
    return Ending(catalog.FAILED, "exception", "", f"Exit status {status}")


def _script_in(command: Sequence[str]) -> str:
    module = command[2] if len(command) > 2 and command[1] == "-m" else command[0]
    return next((word for word in command if word.endswith((".py", ".sh"))), module).removesuffix(".sh")
