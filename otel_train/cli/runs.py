"""`otel-train runs` and `otel-train report`"""

from __future__ import annotations

import json
import time
from typing import IO

import click

from otel_train.cli import options
from otel_train.model.text import for_terminal
from otel_train.records.folder import SHORT_ID, RecordFolder, records_path
from otel_train.records.pruning import stored_records
from otel_train.records.report import Record, account_of, read_record, read_stretches, report_of, summary_of

_SHORTEST_PREFIX = 4


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.records
def runs(as_json: bool, records: str | None) -> None:
    """List the recorded runs, the newest first."""
    from otel_train.cli.report_text import show_runs  # only here, as rich would enlarge the sidecar

    folder = _folder(records)
    summaries = list(map(summary_of, _readable(_read_all(folder))))
    if as_json:
        click.echo(json.dumps(summaries, indent=2))
    else:
        show_runs(summaries, folder)


@click.command()
@click.argument("names", metavar="[RUN]...", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the curves.")
@click.option(
    "--html",
    type=click.File("w", encoding="utf-8"),
    metavar="FILE",
    help="Write one page that needs no other file. Several runs share its charts.",
)
@options.records
def report(names: tuple[str, ...], as_json: bool, html: IO[str] | None, records: str | None) -> None:
    """Tell how a run went. RUN is its id in `otel-train runs`, its run id or its name. The default is the newest."""
    from otel_train.cli.report_text import show_report
    from otel_train.export.page import report_page

    folder = _folder(records)
    found = _read_all(folder, names)
    chosen = [_choose(name, found, folder) for name in names] or _readable(found)[:1]
    if not chosen:
        raise click.ClickException(f"No run is recorded in {folder}.")
    accounts = []
    for record in {record.id: record for record in chosen}.values():
        try:
            chapters = read_stretches(RecordFolder(folder, record.id), record)
        except OSError as error:
            raise _cannot_read(error) from error
        accounts.append(account_of(record, chapters))
    document = report_of(accounts, time.time())
    if html:
        html.write(report_page(document))
    if as_json:
        click.echo(json.dumps(document))
    elif not html:
        show_report(document)


def _folder(records: str | None) -> str:
    if not (folder := records_path(records)):
        raise click.ClickException("No records are kept. Name their folder with --records or OTEL_TRAIN_RECORDS.")
    return folder


def _read_all(folder: str, names: tuple[str, ...] = ()) -> list[Record]:
    """Return the records, the newest first. If all `names` are ids, only those are read."""
    try:
        ids = [one.id for one in stored_records(folder)]
        by_id = [[one for one in ids if _is_prefix(name, one) and len(name) >= SHORT_ID] for name in names]
        ids = sorted({one for matches in by_id for one in matches}) if by_id and all(by_id) else ids
        found = [read_record(RecordFolder(folder, one), time.time()) for one in ids]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise _cannot_read(error) from error
    return sorted(found, key=_last_start, reverse=True)


def _cannot_read(error: OSError) -> click.ClickException:
    return click.ClickException(f"Cannot read {error.filename}: {error.strerror}.")


def _last_start(record: Record) -> float:
    return max((rank.started or record.run.began for rank in record.run.ranks), default=0.0) if record.run else 0.0


def _readable(records: list[Record]) -> list[Record]:
    for problem in (problem for record in records if not record.run for problem in record.problems):
        click.echo(f"Warning: {for_terminal(problem)}", err=True)
    return [record for record in records if record.run]


def _choose(name: str, records: list[Record], folder: str) -> Record:
    """Return the newest run with this name or run id, or else the one whose id begins with it."""
    named = [one for one in records if one.run and name in (one.run.run, one.run.run_id)]
    by_id = [one for one in records if _is_prefix(name, one.id)]
    if not named and len(by_id) > 1:
        raise click.ClickException(f"The ids of {len(by_id)} runs begin with {name}. Give more of the id.")
    if not named and not by_id:
        raise click.ClickException(f"No run {name!r} is recorded in {folder}. `otel-train runs` lists those that are.")
    record = (named or by_id)[0]
    if not record.run:
        raise click.ClickException(for_terminal(" ".join(record.problems)) or f"The record {name} holds no rank.")
    return record


def _is_prefix(name: str, id: str) -> bool:
    return len(name) >= _SHORTEST_PREFIX and id.startswith(name)
