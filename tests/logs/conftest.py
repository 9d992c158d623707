import os
import time

import pytest
from prometheus_client import generate_latest

from otel_train.export.prometheus import PrometheusReader
from otel_train.export.resource import exporter_resource
from otel_train.logs.follower import Follower
from otel_train.logs.logbook import LogOptions
from otel_train.logs.once import read_logs
from otel_train.store.directory import StateDirectory
from tests.support.metrics import Metrics


@pytest.fixture
def dump(tmp_path):
    reader = PrometheusReader(exporter_resource(StateDirectory()))

    def dump(*contents, name="job.log", **options):
        """Each content is a path, or the text or bytes of a file to write."""
        paths = []
        for content in contents:
            if isinstance(content, (str, bytes)):
                (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
                content = tmp_path / name
            paths.append(str(content))
        scan, all_read = read_logs(paths, LogOptions(**options), time.time())
        metrics = Metrics(generate_latest(reader.expose(scan)).decode())
        metrics.all_read = all_read
        return metrics

    return dump


class Following:
    """A follower in simulated time, which starts at the real time so that it fits the files' own."""

    def __init__(self, folder, clock, scrape):
        self.folder = folder
        self._clock = clock
        self._scrape = scrape
        self._follower = None

    def start(self, pattern="*", descriptors=1024, **options):
        self.stop()
        self._follower = Follower(
            [str(self.folder / pattern)], StateDirectory(), LogOptions(**options), 900, self._clock.wall, descriptors
        )
        return self.after(0)

    def stop(self):
        if self._follower:
            self._follower.close()

    def write(self, text, name="job.log", age=0):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(text.encode() if isinstance(text, str) else text)
        os.utime(path, (self._clock.wall() - age,) * 2)
        return path

    def after(self, seconds=2):
        self._clock.advance(seconds)
        while self._follower.poll():
            pass
        return self._scrape()


@pytest.fixture
def following(tmp_path, clock, scrape):
    clock.epoch = float(int(time.time()))
    (tmp_path / "logs").mkdir()
    following = Following(tmp_path / "logs", clock, scrape)
    yield following
    following.stop()
