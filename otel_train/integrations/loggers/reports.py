"""Takes a logger's call into the launcher's run. Where no hook sees a step, a logged training loss makes one."""

from __future__ import annotations

import weakref
from typing import Any

from otel_train import catalog
from otel_train.integrations.ambient import ambient
from otel_train.integrations.loggers import candidacy
from otel_train.integrations.loggers.tags import Tag, is_scalar, scalars_in
from otel_train.model import roles
from otel_train.model.sources import Figure
from otel_train.model.vocabulary import ONLY_IF_ALONE
from otel_train.model.warnings import suppress_ours
from otel_train.recording.run import session_of
from otel_train.recording.session import Session
from otel_train.recording.tensors.scalars import NotANumberError, read_scalar

_MAX_HELD = 256

Scalars = list[tuple[str, Tag, Any]]


class _Reports:
    """What the loggers have told one run."""

    def __init__(self, pacer: tuple[str, str] | None = None, pacer_grade: int = 0) -> None:
        self._pacer, self._pacer_grade = pacer, pacer_grade  # the logger and key of the loss that makes steps
        self._own_steps = 0
        self._loss_grades: dict[str, int] = {}  # the best so far, by phase
        self.has_several_parts = False

    def take(self, session: Session, logger: str, scalars: Scalars, step: Any) -> None:
        if self._pacer and session.life.step_calls != self._own_steps:
            self._pacer = None  # The hooks see steps after all.
        if self._pacer:
            self._step(session, logger, scalars, step)
        figures: dict[Figure, Any] = {}
        for _, tag, _ in scalars:
            if tag.figure.role == roles.LOSS and tag.grade is not None:
                self._loss_grades[tag.figure.phase] = min(tag.grade, self._loss_grades.get(tag.figure.phase, tag.grade))
        for _, tag, raw in scalars:
            figure = tag.figure
            if tag.is_step or figure in figures or figure in session.logged.refused:
                continue
            # A mean never replaces the loss that it is a mean of.
            is_loss = figure.role == roles.LOSS
            if is_loss and (tag.grade != self._loss_grades[figure.phase] or (self._pacer and _is_training_loss(tag))):
                continue
            if (number := _read(raw)) is not None:
                figures[figure] = number
        if figures:
            session.add_logged(figures)

    def _step(self, session: Session, logger: str, scalars: Scalars, step: Any) -> None:
        for key, tag, _ in scalars:
            if tag.grade is not None and _is_training_loss(tag):
                if tag.grade < self._pacer_grade:
                    self._pacer, self._pacer_grade = (logger, key), tag.grade
                elif self._pacer and key != self._pacer[1]:
                    self.has_several_parts = True
        for key, _, raw in scalars:
            if (logger, key) == self._pacer:
                is_whole = self._pacer_grade < ONLY_IF_ALONE or not self.has_several_parts
                loss = _read(raw) if is_whole else None
                session.step((loss, _read(step), None, None, None, None, None), None, catalog.TRAIN)
                self._own_steps = session.life.step_calls


_by_run: weakref.WeakKeyDictionary[Session, _Reports] = weakref.WeakKeyDictionary()
# Until the process is a rank: the latest number and step of each logger's keys.
_held: dict[tuple[str, str], tuple[Tag, Any, Any]] = {}


def report(logger: str, data: Any, step: Any, default_phase: str = catalog.TRAIN) -> None:
    """Take the named numbers of one call."""
    run = ambient.of_this_thread()
    if not (session_of(run).takes_additions if run else ambient.may_start()):
        return
    scalars = scalars_in(data, default_phase)
    if not is_scalar(step):
        step = next((raw for _, tag, raw in scalars if tag.is_step), None)
    if run:
        session = session_of(run)
        (_by_run.get(session) or _by_run.setdefault(session, _Reports())).take(session, logger, scalars, step)
    else:
        _start_if_training(logger, scalars, step)


def _start_if_training(logger: str, scalars: Scalars, step: Any) -> None:
    losses = [(tag.grade or 0, key) for key, tag, _ in scalars if _is_training_loss(tag)]
    if losses and not candidacy.is_relaying():
        grade, key = min(losses)
        # A part may turn out to be one of several, and the hooks in torch may yet see this very step.
        is_clear = grade < ONLY_IF_ALONE and not candidacy.has_hooks()
        if (is_clear or (logger, key) in _held) and (run := ambient.start()):
            _begin(session_of(run), (logger, key), grade).take(session_of(run), logger, scalars, step)
            return
    for key, tag, raw in scalars:
        if (logger, key) in _held or len(_held) < _MAX_HELD * (1 + _is_training_loss(tag)):
            _held[logger, key] = tag, _read(raw), _read(step)


def _begin(session: Session, pacer: tuple[str, str], grade: int) -> _Reports:
    reports = _by_run[session] = _Reports(pacer, grade)
    held = sorted(_held.items(), key=lambda item: item[0] != pacer)
    _held.clear()
    reports.has_several_parts = len({key for (_, key), (tag, *_) in held if _is_training_loss(tag)}) > 1
    for (logger, key), (tag, number, step) in held:
        reports.take(session, logger, [(key, tag, number)], step)
    return reports


def _is_training_loss(tag: Tag) -> bool:
    return tag.grade is not None and tag.figure.phase == catalog.TRAIN


def _read(raw: Any) -> Any:
    """The script has not given this to us, so it is not told of what we cannot read."""
    if raw is not None:
        with suppress_ours(NotANumberError, OverflowError, TypeError, ValueError):
            return read_scalar(raw)
    return None
