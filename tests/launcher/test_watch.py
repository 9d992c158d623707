"""The launcher's scans of its ranks stay cheap, however many ranks there are."""

import itertools
import time

from otel_train.export.telling.teller import Teller
from otel_train.launcher import watch
from otel_train.launcher.ranks import LaunchedRanks
from otel_train.model.warnings import Warnings
from otel_train.recording.run import session_of
from otel_train.records.keeper import Keeper
from tests.support.system import wait_for


def test_after_a_costly_scan_for_the_curves_the_next_is_put_off(start_run, scanner, tmp_path, monkeypatch):
    life = session_of(start_run()).life
    ranks = LaunchedRanks(str(tmp_path))
    ranks.add(life.rank_file.directory.file(life.requested_key.stem))
    monkeypatch.setattr(watch, "_SCAN_SECONDS", 3600.0)  # Only the scans for the curves remain.
    monkeypatch.setattr(time, "thread_time", itertools.count(step=10).__next__)
    keeper = Keeper(scanner.directory, str(tmp_path / "records"))
    watcher = watch.Watch(ranks, scanner.directory, Teller(scanner.directory), keeper, (), Warnings())

    watcher.start()
    wait_for(keeper.heads)
    watcher.pause()
    keeper.close()

    assert 100 < keeper.seconds_to_next_scan(time.time()) <= 10 / 0.05
