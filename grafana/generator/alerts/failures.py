"""Ranks that failed or were killed, and which brought down the others. This follows diagnosis/checks/failure.py."""

from __future__ import annotations

from grafana.generator.alerts import holdups
from grafana.generator.alerts.blame import LATEST_START, RANKS_SEEN, SIZE, without_rank
from grafana.generator.alerts.incidents import COUNTS, LATELY, MEMORY, Incident, has_risen, last
from grafana.generator.alerts.rule import CRITICAL, WARNING, Alert, Group, Part
from grafana.generator.alerts.signals import HEARTBEAT, SIGNALLED, SIGTERM
from grafana.generator.alerts.texts import AT_PLACE, HOST, RUN_NAME, WHO, cases, note_if
from grafana.generator.promql import OF_RUN, RANK, RUN, any_one, first_of, highest, lowest, ranks_in, with_label
from grafana.generator.tunables import Amount, limits
from otel_train import catalog
from otel_train.model.causes import CONSEQUENCES, NETWORK_ERROR_TYPES, ROOT_CAUSES
from otel_train.store import activity

_FAILURES = Group("failures", limits.EVENT_INTERVAL)
_ENDS = Group("ends", limits.STATE_INTERVAL)

_WHEN = "training_last_failure_timestamp_seconds"
_INFO = "training_last_failure_info"
_PLACE = "training_failure_place_timestamp_seconds"
_INCIDENT = Incident("failure", _WHEN, "training_failures_total", _FAILURES)
# This is larger than any time, so adding it puts failures in order.
_LATER = 1e10


def _failed_with(*reasons: str) -> str:
    return last(_WHEN + '{reason=~"' + "|".join(reasons) + '"}')


def _killed_after_freezing() -> str:
    """Such a kill is dated at the last heartbeat, a whole timeout before the failures of the ranks that waited."""
    counted = has_risen('training_failures_total{reason="killed"}')
    return lowest(f"{_failed_with('killed')} < {LATELY} and on ({RANK}) {counted}")


def _since() -> str:
    """What came before both the latest failures and a restart is an earlier attempt's."""
    restart = last(LATEST_START)
    return f"{_INCIDENT.latest} - {limits.FAILURE_SPREAD} < {restart} or {restart} or 0 * {_INCIDENT.latest}"


_KILLED_AFTER_FREEZING = Part("killed_after_freezing", _killed_after_freezing(), COUNTS)
_SINCE = Part("failures_since", _since(), _FAILURES)


def _in_order() -> str:
    """Return the incident's failures, with the lowest values for the likeliest causes."""
    # Release 1 has no reason for a lost connection.
    by_type = last(_INFO + '{reason="exception", type=~"' + "|".join(NETWORK_ERROR_TYPES) + '"}')
    by_text = last(
        _INFO + '{reason="exception", message=~"(?s).*Connection (closed|reset) by (remote )?peer.*", '
        'message=~"(?si).*(gloo|nccl).*"}'
    )
    followed = f"{_failed_with(*CONSEQUENCES)} or {_failed_with('exception')} and on ({RANK}) ({by_type} or {by_text})"
    delay = f"0 * {_failed_with(*ROOT_CAUSES)} - {_LATER} or 0 * ({followed}) + {2 * _LATER} or 0 * {last(_WHEN)}"
    return f"({_INCIDENT.times} >= {OF_RUN} {_SINCE}) + ({delay}) or {_KILLED_AFTER_FREEZING} + {_LATER}"


_IN_ORDER = Part("failures_in_order", _in_order(), _FAILURES, is_wide=True)


_BY_REASON = Part("first_failure_by_reason", f"min by ({RUN}, reason) ({_IN_ORDER})", _FAILURES)


def _tie_ends() -> str:
    # A killed rank lived for up to one beat after the time that it is dated at.
    latest = f"{_BY_REASON} + 1 and on ({RUN}, reason) {_failed_with('killed')} or {_BY_REASON}"
    return f"min by ({RUN}) ({latest}) + {limits.FAILURE_TIE}"


_TIE_ENDS = Part("failures_tied_until", _tie_ends(), _FAILURES)
_TIED = Part("first_failures", f"{_IN_ORDER} <= {OF_RUN} {_TIE_ENDS}", _FAILURES, is_wide=True)
_TIED_RANKS = Part("first_failed_ranks", ranks_in(_TIED), _FAILURES)
_EARLIEST = Part("earliest_failure", lowest(_IN_ORDER), _FAILURES)


def _with_message() -> str:
    # After restarts a rank has had several messages. We want the current one, or any if its exporter is gone.
    its_own = f"and on ({RANK}, reason) {_EARLIEST}"
    message = highest(first_of(f"{_INFO} {its_own}", f"{last(_INFO)} {its_own}"))
    return first_of(f"{_EARLIEST} * on ({RANK}, reason) group_left (type, message) {message}", _EARLIEST)


_FIRST = Part("first_failure", _with_message(), _FAILURES)
# In these runs every failure only followed. The value is the time of the first.
_FOLLOWED = Part("only_followed", f"min by ({RUN}, reason) (({_EARLIEST} >= {2 * _LATER}) - {2 * _LATER})", _FAILURES)


def _in_different_ways() -> str:
    def differ(series: object, label: str) -> str:
        return f"count by ({RUN}) (group by ({RUN}, {label}) ({series})) > 1"

    reasons = f"{_BY_REASON} <= {OF_RUN} {_TIE_ENDS}"
    # Ranks run out of memory wherever they happen to be.
    places = f"{last(_PLACE)} >= {OF_RUN} {_SINCE} unless on ({RANK}) {_failed_with('oom')} and on ({RANK}) {_TIED}"
    return f"({_TIED_RANKS} > 1 and ({differ(reasons, 'reason')} or {differ(places, 'where')}))"


_OF_THE_ATTEMPT = f"{SIGNALLED} >= {OF_RUN} {_SINCE}"
# In these runs a SIGTERM came before the first failure, which only followed. The value is the signal's time.
_PREEMPTED = Part("preempted_at", f"min by ({RUN}) ({_OF_THE_ATTEMPT}) <= {OF_RUN} {_FOLLOWED}", _FAILURES)


def _sigterms() -> str:
    # Under NCCL no peer notices a death before the launcher has terminated it too, so no rank has failed.
    of_failed_job = last(SIGTERM + '{has_job_failed="true"}')
    alone = f"max without (where, has_job_failed) ({of_failed_job}) > {LATELY} unless on ({RUN}) {_EARLIEST}"
    return f"{_OF_THE_ATTEMPT} and on ({RUN}) {_PREEMPTED} or {alone}"


_SIGTERMS = Part("sigterms", _sigterms(), _FAILURES, is_wide=True)


def _terminated_first() -> str:
    """Return the rank that a SIGTERM reached first, unless it reached every rank at once."""
    first = f"{_SIGTERMS} <= {OF_RUN} (min by ({RUN}) ({_SIGTERMS}) + {limits.SIGTERM_TIE})"
    size = f"max_over_time({RANKS_SEEN}[{limits.SIGTERM_MEMORY:span}])"
    return f"{lowest(_SIGTERMS)} unless on ({RUN}) {ranks_in(first)} >= {size}"


_TERMINATED_FIRST = Part("terminated_first", _terminated_first(), _FAILURES, is_optional=True)
_COMPLETED = Part("completed_at", f'{HEARTBEAT} and on ({RANK}) training_rank_state{{state="complete"}} == 1', _ENDS)


def _seen_at_the_failure(series: object, lag: Amount = limits.SCRAPE_INTERVAL + 15) -> str:
    """The values of `series` are the times at which it was seen. An earlier or a later silence does not count."""
    # A rank that saves after its SIGTERM is silent too.
    begun_by = first_of(_PREEMPTED, f"{_FOLLOWED} + {limits.SCRAPE_INTERVAL}")
    return (
        f"(max_over_time({series}[{MEMORY:span}]) >= {OF_RUN} ({_FOLLOWED} - {lag}) "
        f"and min_over_time({series}[{MEMORY:span}]) <= {OF_RUN} {begun_by})"
    )


def _culprit() -> str:
    """Return the rank that brought down the others without a failure of its own, and without being told to end."""
    held_up = first_of(
        _seen_at_the_failure(holdups.doing(activity.FROZEN, activity.RAISING)),
        _seen_at_the_failure(holdups.WAITS_FOR_NOBODY),
        _seen_at_the_failure(holdups.MINORITY, 2 * limits.TREND_INTERVAL),
    )
    completed = (
        f"max_over_time({_COMPLETED}[{MEMORY:span}]) <= {OF_RUN} {_FOLLOWED} "
        f">= {OF_RUN} ({_FOLLOWED} - {limits.FAILURE_SPREAD}) unless on ({RUN}) {_PREEMPTED}"
    )
    by_evidence = {
        "absent": holdups.as_rank(_seen_at_the_failure(holdups.ABSENT)),
        "hang": f"max without ({', '.join(catalog.SILENCE_TIME.labels)}) {any_one(held_up)}",
        "exit": lowest(completed),
    }
    return first_of(*(with_label(ranks, "evidence", name) for name, ranks in by_evidence.items()))


_CULPRIT = Part("brought_down_by", _culprit(), _FAILURES, is_optional=True)


def _with_followers_reason(culprit: object) -> str:
    return f"{culprit} + on ({RUN}) group_left (reason) (0 * {_FOLLOWED})"


def _without_culprit(evidence: str, runs: str, failure: Part | str = _FIRST) -> str:
    return with_label(f"{without_rank(failure)} and on ({RUN}) {runs}", "evidence", evidence)


def _failure() -> str:
    # The next scrape of another node may still show the cause, or that a pod was preempted.
    is_settled = f"({_FOLLOWED} and {_FOLLOWED} offset {limits.SCRAPE_INTERVAL:span} unless on ({RUN}) {_PREEMPTED})"
    own = first_of(
        _without_culprit("tie", _in_different_ways(), f"max without (reason) ({_EARLIEST})"),
        _without_culprit("alike", f"{_TIED_RANKS} >= ({SIZE} > 1)"),
        _FIRST,
    )
    return first_of(
        _with_followers_reason(_CULPRIT),
        _without_culprit("followed", is_settled),
        f"{own} unless on ({RUN}) {_FOLLOWED}",
    )


def _preemption() -> str:
    first = with_label(first_of(_with_followers_reason(_TERMINATED_FIRST), _TERMINATED_FIRST), "evidence", "sigterm")
    return f"{first_of(first, _without_culprit('terminated', _PREEMPTED.name, _EARLIEST))} unless on ({RUN}) {_CULPRIT}"


_IF_COMMAND = '{{ if eq $labels.rank "' + str(catalog.COMMAND_RANK) + '" }}'
_FOLLOWERS = '{{ if eq $labels.reason "collective_timeout" }}timed out{{ else }}lost their connections{{ end }}'
_ON_INSTANCE = f"That rank ran on {HOST}."
# The summary and the description for each evidence. A rank's own failure has none.
_TEXTS = {
    "absent": (f"{WHO} never arrived, and the others {_FOLLOWERS}", _ON_INSTANCE),
    "hang": (f"{WHO} hung until the others {_FOLLOWERS}", _ON_INSTANCE),
    "sigterm": (f"{WHO} was terminated before the others", _ON_INSTANCE),
    "terminated": (f"{RUN_NAME} was terminated, and then some ranks {_FOLLOWERS}", "No rank stands out."),
    "exit": (f"{WHO} ended before the others, which {_FOLLOWERS}", _ON_INSTANCE),
    "followed": (
        f"{RUN_NAME} failed: its ranks {_FOLLOWERS}",
        "They only followed, and we cannot tell which is at fault.",
    ),
    "tie": (f"{RUN_NAME} failed in different ways at once", "We cannot tell which rank was first."),
    "alike": (f"Every rank of {RUN_NAME} failed at once: " + "{{ $labels.reason }}", "No rank stands out."),
}
_OWN_TEXTS = (
    _IF_COMMAND
    + f"The command of {RUN_NAME} failed after its ranks had completed"
    + "{{ else }}"
    + WHO
    + ' {{ if eq $labels.reason "killed" }}was killed{{ else }}failed: {{ $labels.reason }}{{ end }}{{ end }}',
    _IF_COMMAND + "It ran on {{ else }}It was the first rank to go, on {{ end }}" + HOST + ".",
)
_SUMMARY, _DESCRIPTION = (
    cases("$labels.evidence", {name: texts[index] for name, texts in _TEXTS.items()}, _OWN_TEXTS[index])
    for index in range(2)
)
_ERROR = "{{ if $labels.type }} {{ $labels.type }}{{ with $labels.message }}: {{ . }}{{ end }}{{ end }}"


def _latest(metric: str) -> str:
    return f"topk(1, last_over_time({metric}{{SAME}}[{MEMORY:span}]))"


_NOTE = cases(
    "$labels.evidence",
    {
        "hang": note_if(_latest(holdups.SILENCE), f"It {holdups.DEED}"),
        "sigterm": note_if(_latest(SIGTERM), "The signal came" + AT_PLACE),
    },
    "{{ if $labels.type }}" + note_if(_latest(_PLACE), "(at {{ .Labels.where }})") + "{{ end }}",
)

RULES: tuple[Alert | Part, ...] = (
    *(*_INCIDENT.parts, _KILLED_AFTER_FREEZING, _COMPLETED, _SINCE, _IN_ORDER, _BY_REASON, _TIE_ENDS, _TIED),
    *(_TIED_RANKS, _EARLIEST, _FIRST, _FOLLOWED),
    *(_PREEMPTED, _SIGTERMS, _TERMINATED_FIRST, _CULPRIT),
    *(
        Alert(
            name="TrainingRankFailed",
            severity=severity,
            query=query,
            group=_FAILURES,
            summary=_SUMMARY,
            description=_DESCRIPTION + _ERROR,
            note=_NOTE,
        )
        for severity, query in ((WARNING, _preemption()), (CRITICAL, _failure()))
    ),
)
