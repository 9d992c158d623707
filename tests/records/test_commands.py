"""`runs` and `report`, on a record of each released format. Never write those files again."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from otel_train.records import format
from tests.support.records import command, points, recorded

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture
def stored(records):
    shutil.copytree(FORMATS / "1/records", records)
    return records


def holds(now, then):
    """Whether all that was there then still is. A later release may add fields."""
    if isinstance(then, dict):
        return all(holds(now[name], value) for name, value in then.items())
    return len(now) == len(then) and all(map(holds, now, then)) if isinstance(then, list) else now == then


@pytest.mark.parametrize("version", range(1, format.VERSION + 1))
def test_all_that_a_record_held_is_still_reported(version):
    then = json.loads(gzip.decompress((FORMATS / f"{version}/report.json.gz").read_bytes()))

    assert len(then["runs"]) == 2
    for account in then["runs"]:
        assert holds(recorded(FORMATS / f"{version}/records", account["id"]), account)


def test_runs_lists_the_newest_first_with_outcome_and_first_finding(stored):
    _, newest, oldest = command("runs").stdout.splitlines()

    assert "[bold]007" in newest
    assert " complete " in newest
    assert " failed " in oldest
    assert "rank 1 raised ValueError: a bad shard" in oldest


def test_a_run_is_named_by_its_id_its_run_id_or_its_name_and_else_is_the_newest(stored):
    fixture = recorded(stored, "fixture")

    assert recorded(stored)["run"] == "[bold]007"
    assert recorded(stored, "7")["id"] == recorded(stored, fixture["id"][:8])["id"] == fixture["id"]
    both = json.loads(command("report", "--json", "fixture", "[bold]007").stdout)
    assert ([run["run"] for run in both["runs"]], both["findings"]) == (["fixture", "[bold]007"], fixture["findings"])


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["report", "gtp"], "No run 'gtp' is recorded in"),
        (["report", "--records=/nowhere"], "No run is recorded in /nowhere"),
        (["runs", "--records=off"], "No records are kept"),
        (["runs", "--records=/dev/null"], "Cannot read /dev/null: Not a directory"),
        (["report", "--html=/nowhere/report.html"], "/nowhere/report.html"),
    ],
)
def test_an_error_names_its_cause(stored, arguments, says):
    result = command(*arguments)

    assert (result.exit_code, result.stdout) == (1, "")
    assert says in result.stderr


def test_torn_curves_keep_what_came_before_the_tear(stored):
    before = points(recorded(stored, "fixture"), "loss")
    for path in stored.glob("*/*.curves.gz"):
        path.write_bytes(path.read_bytes() + path.read_bytes()[:100])

    assert points(recorded(stored, "fixture"), "loss") == before


@pytest.mark.parametrize(
    ("content", "says"),
    [(b"", "is damaged"), (b"junk", "is damaged"), (gzip.compress(b'{"format": 99}'), "needs a later release")],
    ids=["empty", "junk", "newer"],
)
def test_a_head_that_cannot_be_read_is_named_and_the_rest_is_reported(stored, content, says):
    whole, other = recorded(stored, "fixture"), recorded(stored)["id"]
    (stored / whole["id"] / "9-0123456789ab.head.gz").write_bytes(content)
    for path in (stored / other).glob("*.head.gz"):
        path.write_bytes(content)

    account = recorded(stored, "fixture")
    assert (account["findings"], says in account["problems"][0]) == (whole["findings"], True)
    assert says in command("runs").stderr
    assert says in command("report", other).stderr


def test_status_points_to_the_records_when_it_has_no_ranks(state):
    state.mkdir()

    assert "`otel-train report`" in command("status").stdout
