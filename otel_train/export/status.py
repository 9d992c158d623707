"""The findings and each rank's state in plain fields, for /status.json and `otel-train status`."""

from __future__ import annotations

from typing import Any

from otel_train.diagnosis.finding import Finding
from otel_train.diagnosis.rank_status import rank_status, worst_first
from otel_train.export.judge import Judge
from otel_train.store.scanner import Scan
from otel_train.store.view import RankView
from otel_train.store.viewing import views_of


def node_status(scan: Scan, judge: Judge) -> dict[str, Any]:
    """Return the findings and the status of all ranks as strict JSON, with the ranks at fault first.

    An unknown value is None, and a loss that is not finite is "NaN", "Infinity" or "-Infinity".
    """
    views = views_of(scan)
    return status_of(scan, views, judge.update(views, scan.time))


def status_of(scan: Scan, views: list[RankView], findings: list[Finding]) -> dict[str, Any]:
    """Return what `node_status` does, for a scan that has been judged already."""
    still_open: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        if finding.ended is None:
            still_open.setdefault((finding.run, finding.run_id), []).append(finding)
    ranks = [rank_status(rank, still_open.get(rank.key[:2], ())) for rank in views]
    return {
        "time": scan.time,
        "findings": [finding.to_json() for finding in findings],
        "ranks": sorted(ranks, key=worst_first),
        "files_skipped": sum(scan.skipped.values()),
    }
