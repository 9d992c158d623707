"""Every run, the worst first."""

from __future__ import annotations

from grafana_foundation_sdk.builders.dashboard import Dashboard

from grafana.generator.dashboards.board import link_to, new_dashboard
from grafana.generator.dashboards.panels import NOT_FINITE_IS_RED, Series, Style, graph, number, thresholds
from grafana.generator.dashboards.tables import COLOURED_TEXT, RUN_LINK, Label, Value, firing_alerts, named, table
from grafana.generator.promql import highest, join, per_run

# A run takes the worst state among its ranks.
_STATES = (("complete", "blue"), ("terminated", "text"), ("running", "green"), ("failed", "red"), ("killed", "red"))
_ALERTS = 'ALERTS{alertname=~"Training.+", alertstate="firing", run!=""%s}'
_TOKEN_RATE = per_run("sum", 'run:training_tokens_per_second:sum{phase="train"}')

_PROGRESS: Style = {"unit": "percentunit", "min": 0, "max": 1, "decimals": 0}
_HEADROOM: Style = {
    **COLOURED_TEXT,
    "unit": "percentunit",
    "decimals": 0,
    "thresholds": thresholds("red", [(0.05, "orange"), (0.1, "text")]).build(),
}


def _has(states: str) -> str:
    return f'run:training_rank_state:sum{{state=~"{states}"}} > 0'


def _worst_of(*conditions: str) -> str:
    """For each run, the place in `conditions` of the last one that holds."""
    levels = [join("*", level, per_run("group", condition)) for level, condition in enumerate(conditions)]
    return join("or", *reversed(levels))


def _runs() -> list[Label | Value]:
    health = _worst_of(
        _has(".+"), _has("running"), _has("failed|killed"), _ALERTS % "", _ALERTS % ', severity="critical"'
    )
    health_names = named(
        (0, "ended", "text"), (1, "ok", "green"), (2, "broken", "red"), (3, "warning", "orange"), (4, "critical", "red")
    )
    return [
        Label("Run", "run", RUN_LINK),
        Label("Id", "run_id"),
        Value("Health", health, health_names),
        Value("Alerts", per_run("count", per_run("group", _ALERTS % "", "alertname"))),
        Value(
            "State",
            _worst_of(*(_has(state) for state, _ in _STATES)),
            named(*((level, *state) for level, state in enumerate(_STATES))),
        ),
        Value("Ranks running", per_run("sum", 'run:training_rank_state:sum{state="running"}')),
        Label("Stage", "stage"),
        Value(None, per_run("max", highest("run:training_stage:sum > 0"), "stage")),
        Value("Step", per_run("max", "run:training_step:max"), {"unit": "locale"}),
        Value(
            "Progress",
            per_run("max", "run:training_progress_ratio:min"),
            {**_PROGRESS, "custom.cellOptions": {"type": "gauge", "mode": "basic"}},
        ),
        Value("ETA", per_run("max", "run:training_eta_seconds:max"), {"unit": "s"}),
        Value(
            "Loss",
            per_run("avg", 'run:training_loss:avg{phase="train"}'),
            {**COLOURED_TEXT, "mappings": NOT_FINITE_IS_RED},
        ),
        Value("Tokens/s", _TOKEN_RATE, {"unit": "short"}),
        Value("Steps/s", per_run("max", 'run:training_steps_per_second:avg{phase="train"}'), {"unit": "short"}),
        Value("Goodput", per_run("max", "run:training_goodput:ratio1h"), _PROGRESS),
        Value("MFU", per_run("max", "run:training_mfu_ratio:avg"), _PROGRESS),
        Value("GPU headroom", per_run("min", "run:training_gpu_memory_headroom_ratio:min"), _HEADROOM),
        Value("Host headroom", per_run("min", "run:training_host_memory_headroom_ratio:min"), _HEADROOM),
    ]


def dashboard() -> Dashboard:
    board = new_dashboard("fleet", "Every training run, the worst first.")
    to_run: Style = {"links": link_to("run", run="__field.labels.run", run_id="__field.labels.run_id")}
    name = "{{run}} ({{run_id}})"
    running, broken = (f'run:training_rank_state:sum{{state=~"{states}"}}' for states in ("running", "failed|killed"))
    for panel in (
        number("Runs running", "Runs with a running rank.", "none", f"sum({running} > bool 0)", 6),
        number("Ranks running", "Over all runs.", "none", f"sum({running})", 6),
        number(
            "Ranks failed or killed", "Those that are still served and have not restarted.", "none", f"sum({broken})", 6
        ).thresholds(thresholds("text", [(1, "red")])),
        number("Tokens per second", "Training tokens of all running ranks.", "short", f"sum({_TOKEN_RATE})", 6),
        table(
            "Runs",
            "Runs with alerts come first. Stage is that of most ranks. Headroom is the share of the limit that the "
            "fullest rank has left, at its peak on the GPU. A run with alerts but no state is out of contact.",
            *_runs(),
            sort_by="Health",
            height=12,
        ),
        firing_alerts(),
        graph(
            "Tokens per second",
            "Training tokens of the 20 fastest runs.",
            "short",
            Series(name, f"topk(20, {_TOKEN_RATE})", to_run),
        ).min(0),
        graph(
            "GPU memory headroom",
            "Share of the limit above the peak, on the fullest GPU of the 20 tightest runs.",
            "percentunit",
            Series(name, "bottomk(20, run:training_gpu_memory_headroom_ratio:min)", to_run),
        ).min(0),
    ):
        board.with_panel(panel)
    return board
