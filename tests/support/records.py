"""Records as a user reads them, and simulated nodes that share a folder."""

import json

from click.testing import CliRunner

from otel_train.cli import main
from otel_train.export.judge import Judge
from otel_train.export.telling.changes import Changes
from otel_train.records.keeper import Keeper
from otel_train.store.directory import StateDirectory
from otel_train.store.records import Attempt
from otel_train.store.snapshot import Snapshot


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def recorded(folder, *names):
    """Return the account of the given run, else of the newest, or None while there is none."""
    result = command("report", "--json", "--records", folder, *names)
    assert result.exception is None or isinstance(result.exception, SystemExit), result.exception
    return json.loads(result.stdout)["runs"][0] if result.exit_code == 0 else None


def points(account, name, rank=0):
    """Return a rank's steps with their values."""
    lines = [line for curve in account["curves"] if curve["name"] == name for line in curve["lines"]]
    return [pair for line in lines if line["rank"] == rank for pair in zip(line["step"], line["value"], strict=True)]


def snapshot_of(view, **fields):
    return Snapshot(Attempt(view.key, view.restarts, view.started), view.state, view.heartbeat, {}, {}, **fields)


class Node:
    """A real judge and keeper, which are shown made-up views."""

    def __init__(self, state, records):
        self.directory = StateDirectory(state)
        self.directory.create()
        self.judge, self.keeper = Judge(self.directory), Keeper(self.directory, str(records))
        self.notified = []
        self._changes = Changes()

    def see(self, views, now, is_last=False):
        findings = self.judge.update(views, now, is_last=is_last)
        changes = self._changes.update(findings, now, is_last=is_last)
        self.notified += [one for one in changes if one.finding.reaches() and one.is_for_receivers]
        self.keeper.note(list(map(snapshot_of, views)), views, now, self.judge.verdicts(self._changes.held_back()))
        return findings
