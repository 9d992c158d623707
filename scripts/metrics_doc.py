"""Prints docs/metrics.md from the catalog. `make generate` saves it."""

from otel_train import catalog
from otel_train.catalog import Metric

INTRODUCTION = """\
# Metrics

<!-- Generated from otel_train/catalog.py by `make generate`. -->

- An unknown value has no sample. It is never 0, -1 or a guess. Event counters start at 0.
- "Recent" is the last 30 to 60 s in which the phase took steps. Reading resets nothing.
- Counters and histograms continue when a rank restarts in the same state directory, and so do the gauges marked
  "event". Other gauges start empty.
- An ended rank keeps its last values, except rates, which fall to 0. To add up current values, take running ranks:

  ```promql
  sum by (run, run_id) (
    training_tokens_per_second{phase="train"}
    and on (instance, run, run_id, rank) training_rank_state{state="running"} == 1
  )
  ```

- `max` and `min` hide NaN. `training_loss * 0 != 0` finds NaN and both infinities.
"""


def table(metrics: list[Metric]) -> str:
    rows = ["| Prometheus name | OpenTelemetry name | Unit | Kind | Labels | Meaning |", "|---" * 6 + "|"]
    for metric in metrics:
        cells = (
            f"`{metric.prometheus_name}`",
            f"`{metric.name}`",
            metric.unit and f"`{metric.unit}`",
            metric.kind + (", event" if metric.event else ""),
            ", ".join(f"`{label}`" for label in metric.labels),
            metric.help,
        )
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def main() -> None:
    metrics = list(catalog.METRICS.values())
    print(INTRODUCTION)
    print("## Of each rank\n\nEvery series also has the labels `run`, `run_id` and `rank`.\n")
    print(table([metric for metric in metrics if metric not in catalog.EXPORTER_METRICS]))
    print("\n## Of the exporter\n\nA scrape also has `target_info`, which holds the OpenTelemetry resource.\n")
    print(table(list(catalog.EXPORTER_METRICS)))
    print("\n## Histogram buckets\n")
    for metric in metrics:
        if metric.bounds:
            print(f"- `{metric.prometheus_name}`: {', '.join(f'{bound:g}' for bound in metric.bounds)}")


if __name__ == "__main__":
    main()
