"""What to do with lines of one shape."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field

from otel_train import catalog
from otel_train.logs.formats import FORMATS
from otel_train.logs.formats.format import GENERAL, Format, pattern
from otel_train.logs.layout import Layout
from otel_train.logs.text import failures
from otel_train.logs.text.fields import find_fields, phase_of_line
from otel_train.logs.text.shapes import place_of, shape_of
from otel_train.model import roles as role

_LONGEST_CACHED = 4096

_BAR = r"(?:#%\|[^|]{0,400}\| *(#)/(#)|(#)it) \[[^\],]{0,40}"
_REWRITES = {
    r"[Ee]poch(?:\((\w+)\))?:? {0,9}\[ *(#(?:/#)?)\] ?\[ *(#/ *#)\]": r"\1, epoch: \2, batch: \3",
    r"\[ *(#)/ *(#) \( ?#%\)\]": r", samples: \1, ",
    r"(?i)\bend of (epoch +#)": r"\1",
    r"\bThe grad(?:ient)? norm is ": "grad_norm: ",
}
_FINISHED = re.compile(
    r"(?:^|[|\]:-] ?)\W{0,20}(?:training (?:is |has )?(?:finished|completed?|done|ended)(?: successfully)?"
    r"|(?:finished|done|completed|end of) training|train success)(?:\W*$|[.!]| in | after | at )"
    r"|`Trainer\.fit` stopped",
    re.IGNORECASE,
)
_STAGES = {
    catalog.EVALUATING: r"(?i)\b((running|start|starting|begin) (eval|valid)|validate epoch|(evalu|valid)ating)",
    catalog.CHECKPOINTING: r"(?i)\bsav(?:e|ing) (?:the |a |model |full )?(?:checkpoint|ckpt)",
}
_SAVED = re.compile(r"(?i)\b(?:saved|finished saving) (?:the |a |model )?checkpoint|\bcheckpoint saved")
_CONFIGURATION = re.compile(
    r"(?i)Namespace\(|\w(?:Arguments|Config)\(|\b(?:args|config|hyper-?parameters|hparams)\W{0,3}[:={]"
)
_WORTH_A_LOOK = re.compile(
    r"(?i)loss|step|epoch|iter|\blr|cost|norm|mem|it/s|s/it|\?it|/s\b|/sec|merge|eval|val|test|train|sav|checkpoint|size|freq"
)
_EPOCH_HEADING = r"(?i)^\W{0,80}epoch[ :\[]{0,9}(#)(?: ?(?:/|of) ?(#))?\W*$"
_ASIDES = {role.GRADIENT_NORM, role.STEP_TIME, *role.MEMORY, *role.RATES}
_POSITION = {role.STEP, role.BATCH}


@dataclass
class Plan:
    may_fail: bool = False
    excuses: bool = False  # a traceback that follows it
    layout: Layout | None = None
    aside: bool = False
    redrawn: bool = False
    untitled_bar: tuple[int, int] | None = None  # the places of its count and total
    # Numbers that hold for later lines: their format's name, and each one's role and place.
    settings: list[tuple[str, str, int]] = field(default_factory=list)
    stage: str | None = None
    finished: bool = False
    ends_epoch: bool = False


def plan_for(key: str) -> Plan:
    return _cached_plan(key) if len(key) <= _LONGEST_CACHED else _plan(key)


def _plan(key: str) -> Plan:
    plan = Plan(may_fail=bool(failures.HINT.search(key)), excuses=failures.excuses_a_traceback(key))
    if not _WORTH_A_LOOK.search(key):
        return plan
    shape = shape_of(key)
    format = next((one for one in FORMATS if pattern(one.lines).search(shape)), GENERAL)
    if format is GENERAL or format.finished:
        _find_markers(plan, shape, FORMATS if format is GENERAL else (format,))
    if format is not GENERAL:
        # Such a line can hold any word, but only as a name or as text from the corpus.
        plan.may_fail = plan.may_fail and bool(re.match(r"\W*[\w.]{1,200}(Error|Exception): |ERROR", shape))
    for old, new in (*format.rewrites.items(), *_REWRITES.items()):
        shape = pattern(old).sub(new, shape)
    if bar := pattern(_BAR).search(shape):
        shape = _without_bar(plan, shape, bar)
    layout = Layout(find_fields(shape, format.keys), phase_of_line(shape), format)
    if format is GENERAL and _CONFIGURATION.search(shape):
        return plan
    if _is_record(layout, shape, plan.redrawn):
        plan.layout, plan.stage = layout, None
    elif (
        (layout.roles & _ASIDES or (layout.has_values and layout.phase != catalog.TRAIN))
        and not plan.redrawn
        and not shape.startswith("  ")
    ):
        plan.layout, plan.aside = layout, True
    elif header := pattern(_EPOCH_HEADING).search(shape):
        roles = zip((role.EPOCH, role.TOTAL_EPOCHS), header.groups(), strict=True)
        plan.settings += [("", name, place_of(number)) for name, number in roles if number]
    return plan


_cached_plan = functools.lru_cache(maxsize=2048)(_plan)


def _find_markers(plan: Plan, shape: str, formats: tuple[Format, ...]) -> None:
    for format in formats:
        plan.finished |= bool(format.finished and pattern(format.finished).search(shape))
        plan.ends_epoch |= bool(format.epoch_ended and pattern(format.epoch_ended).search(shape))
        for line, name in format.settings.items():
            if setting := pattern(line).search(shape):
                plan.settings.append((format.name, name, place_of(setting[1])))
    plan.finished |= bool(_FINISHED.search(shape))
    plan.stage = next((stage for stage, words in _STAGES.items() if pattern(words).search(shape)), None)
    if _SAVED.search(shape):
        plan.stage = catalog.TRAINING


def _without_bar(plan: Plan, shape: str, bar: re.Match[str]) -> str:
    title, rest = shape[: bar.start()], shape[bar.end() :]
    plan.redrawn = True
    if bar[1] and not any(map(str.isalpha, title)):
        plan.untitled_bar = place_of(bar[1]), place_of(bar[2])
    if re.search(r"(?i)\b(valid|eval|test|sanity)", title):
        plan.stage = catalog.EVALUATING
    count = f"{bar[1]}/{bar[2]}" if bar[1] else bar[3]
    return f"{title}, batch: {count}{rest}"


def _is_record(layout: Layout, shape: str, in_bar: bool) -> bool:
    """Printed configurations have the same keys, but one to a line and without a loss."""
    roles = layout.roles - {role.RANK}
    if role.DONE in roles:
        return True
    if role.LOSS in roles:
        return (
            len(roles) > 1 or layout.has_values or layout.phase != catalog.TRAIN or not shape.startswith(("  ", "\t"))
        )
    if in_bar:
        return False
    if layout.phase != catalog.TRAIN:
        return layout.has_values and (bool(roles & {*_POSITION, role.EPOCH}) or layout.format is not GENERAL)
    return bool(roles & _POSITION and (roles & {role.LEARNING_RATE, *_ASIDES} or _has_losses(shape)))


def _has_losses(shape: str) -> bool:
    return bool(pattern(r"(?i)(?<!best.)loss\w{0,40}['\"]? ?[:=] ?-?#").search(shape))
