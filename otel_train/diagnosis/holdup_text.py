"""Puts a holdup into words, for a hang and for the timeout that ends one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from otel_train import catalog
from otel_train.diagnosis import holdup as reasons
from otel_train.diagnosis.holdup import Holdup, parties_of
from otel_train.diagnosis.standing import DEAD, FROZEN, GONE, PROGRESSING, Standing
from otel_train.diagnosis.wording import (
    at_place,
    duration,
    ranks_named,
    ranks_that,
    sentence,
    stack_lines,
    where_of,
)
from otel_train.model.places import Frame
from otel_train.model.text import error_text
from otel_train.store.activity import BUSY, EXITING, FINISHED, LOADING, RAISING, RESTING, WAITING, telling_stack

_MAX_PARTIES = 4

# What one rank does, and what several do.
_VERBS = {
    FROZEN: ("is frozen", "are frozen"),
    DEAD: ("has died", "have died"),
    GONE: ("has ended before the others", "have ended before the others"),
    EXITING: ("has reached the script's end but cannot exit", "have reached the script's end but cannot exit"),
    LOADING: ("is waiting for its DataLoader", "are waiting for their DataLoaders"),
    BUSY: ("is busy", "are busy"),
    FINISHED: ("is past its last step", "are past their last step"),
    RESTING: ("is standing still", "are standing still"),
}
_ADVICE = {
    FROZEN: "The process is stopped, or a call holds the GIL. `ps -o stat` shows T for a stopped one.",
    DEAD: "The others cannot go on without it. End the job, and see why that rank died.",
    GONE: "Check that every rank takes the same number of steps.",
    RAISING: "Its clean-up waits for ranks that know nothing of the error. Mend the error, and keep collectives out of "
    "`finally` and `except` blocks.",
    EXITING: "Stop that thread before the script ends, or make it a daemon.",
    LOADING: "Check the storage, and any lock that was held when the workers forked. Try num_workers=0.",
    BUSY: "If this is planned, there is nothing to do.",
    PROGRESSING: "If this is planned, make sure that it takes less than the process group's timeout.",
    FINISHED: "If this is planned, there is nothing to do.",
    RESTING: "Look at what it waits for.",
    reasons.ABSENT: "Look at what it does before init_process_group, with `py-spy dump` for instance.",
    reasons.DEADLOCK: "Every rank must call the same collectives in the same order. Look for a branch on the rank, or "
    "for uneven numbers of batches.",
    reasons.SAME_COLLECTIVE: "No rank is behind, which points to a GPU or the network. Check dmesg for Xid errors, and "
    "run with NCCL_DEBUG=INFO.",
    reasons.OUT_OF_SIGHT: "Check that the other nodes are up. Run `otel-train status` there, or see the alert "
    "TrainingStalled.",
    reasons.UNKNOWN: "Compare the ranks' stacks in `otel-train status --json`.",
}


class Description(NamedTuple):
    cause: str
    where: str | None
    evidence: tuple[str, ...]
    advice: str
    stacks: dict[str, tuple[str, ...]]


def describe(holdup: Holdup) -> Description:
    culprits = holdup.culprits
    others = [one for one in holdup.standings if one.activity not in (WAITING, GONE, DEAD, PROGRESSING)]
    stacks = stack_lines(_stacks([*_one_of_each(culprits or others), *_one_of_each(holdup.waiters)]))
    waits = list(_waits(holdup))
    if culprits:
        alike = _by_deed(culprits)
        (cause, where), details = _deed(alike[0]), _details(alike[0][0])
        more = (sentence(text + at_place(place)) for text, place in map(_deed, alike[1:]))
        advice = _ADVICE[reasons.DEADLOCK if holdup.reason == reasons.DEADLOCK else alike[0][0].activity]
        return Description(cause + at_place(where), where, (*more, *waits, *details), advice, stacks)
    deeds = [_deed(alike) for alike in _by_deed(others)]
    if len(deeds) == 1 and not holdup.waiters:
        text, where = deeds[0]
        cause = f"{text}{at_place(where)}, and no rank stands out"
        return Description(cause, where, tuple(_details(others[0])), _ADVICE[others[0].activity], stacks)
    evidence = (*waits, *(sentence(text + at_place(where)) for text, where in deeds))
    return Description(_cause_without_culprit(holdup), None, evidence, _ADVICE[holdup.reason], stacks)


def _cause_without_culprit(holdup: Holdup) -> str:
    if holdup.absent:
        return ranks_that(holdup.absent, "has never arrived", "have never arrived")
    return {
        reasons.DEADLOCK: "the ranks wait in different collectives, and we cannot tell which is wrong",
        reasons.SAME_COLLECTIVE: "all ranks wait in a collective, so we cannot tell which is at fault",
        reasons.OUT_OF_SIGHT: "the ranks that are seen here all wait, and we cannot tell for which",
    }.get(holdup.reason, "we cannot tell which rank is at fault")


def _by_deed(ranks: Sequence[Standing]) -> list[list[Standing]]:
    """Group ranks that do the same on the same line."""
    groups = defaultdict(list)
    for one in ranks:
        groups[one.activity, where_of(_telling_stack(one))].append(one)
    return list(groups.values())[:_MAX_PARTIES]


def _deed(alike: Sequence[Standing]) -> tuple[str, str | None]:
    first, stage = alike[0], alike[0].view.stage
    if first.activity == RAISING and first.silence and (error := first.silence.handling):
        text = f"raised {error_text(error.type, error.message)}"
        verbs = (text, text)
    elif first.activity == WAITING:
        operation = first.collective and first.collective.operation
        verbs = (f"is in {operation}, unlike the others", f"are in {operation}, unlike the others")
    elif first.activity == PROGRESSING:
        verbs = (f"is still at work in the stage {stage}", f"are still at work in the stage {stage}")
    elif first.activity in (RESTING, BUSY, FROZEN) and stage not in (None, catalog.TRAINING):
        verbs = (
            f"{_VERBS[first.activity][0]} in the stage {stage}",
            f"{_VERBS[first.activity][1]} in the stage {stage}",
        )
    else:
        verbs = _VERBS[first.activity]
    return ranks_that([one.number for one in alike], *verbs), where_of(_telling_stack(first))


def _telling_stack(rank: Standing) -> tuple[Frame, ...]:
    """Return the stack that shows the cause, which is not always where the training thread is now."""
    silence = rank.silence
    if rank.activity == DEAD:
        return rank.view.evidence.failure_stack
    return telling_stack(silence, rank.activity) if silence and rank.activity != FROZEN else rank.stack


def _details(rank: Standing) -> Iterator[str]:
    if rank.activity == FROZEN:
        yield f"Its heartbeat stopped {duration(rank.view.read_at - rank.view.heartbeat)} ago."
    elif not (silence := rank.silence):
        return
    elif rank.activity == RAISING:
        yield f"It is still handling that error{at_place(where_of(rank.stack))}."
    elif rank.activity == EXITING:
        for thread in silence.threads[:_MAX_PARTIES]:
            yield f"Its thread {thread.name!r} still runs{at_place(where_of(thread.frames))}."
    elif rank.activity == LOADING and silence.workers:
        # An idle worker's stack has the script's own lines too, from before the fork.
        inner = [_inside_worker(worker.frames) for worker in silence.workers]
        for where in list(dict.fromkeys(filter(None, map(where_of, inner))))[:_MAX_PARTIES]:
            yield f"Its data worker is at {where}."


def _inside_worker(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    loop = next((index for index, frame in enumerate(frames) if frame.function == "_worker_loop"), len(frames))
    return frames[:loop]


def _waits(holdup: Holdup) -> Iterator[str]:
    whom = "" if not holdup.ranks or holdup.reason == reasons.DEADLOCK else " for it"
    whom = " for them" if whom and len(holdup.ranks) > 1 else whom
    parties = sorted(parties_of(holdup.waiters).items(), key=lambda party: -len(party[1]))
    for (operation, _), party in parties[:_MAX_PARTIES]:
        first = party[0]
        sequence = first.collective and first.collective.sequence
        call = f"{operation} {sequence:,}" if operation and sequence else operation or "a collective"
        verbs = ("waits", "wait") if first.view.state == catalog.RUNNING else ("waited", "waited")
        who = ranks_that([one.number for one in party], *verbs)
        where = where_of(_telling_stack(first) or first.view.evidence.failure_stack)
        yield sentence(f"{who}{whom} in {call}{at_place(where)}")


def _one_of_each(ranks: Sequence[Standing]) -> list[Standing]:
    return [alike[0] for alike in _by_deed(ranks)]


def _stacks(ranks: Sequence[Standing]) -> Iterator[tuple[str, Sequence[Frame]]]:
    for rank in ranks:
        name = ranks_named([rank.number])
        yield name, rank.stack
        if silence := rank.silence:
            yield f"{name}'s exception", silence.handling.stack if silence.handling else ()
            for other in (*silence.workers[:_MAX_PARTIES], *silence.threads[:_MAX_PARTIES]):
                yield f"{name}, {other.name}", other.frames
