"""The one rule between the sources of a rank's figures.

The sources are, from the best down: the hooks, the script's loggers, and its output. A figure belongs to the best
source that gives it at all, and only that source counts its NaNs. A script's own `Run` and a framework's callback are
complete, so nothing is added to them.

The rank applies this rule to its loggers, and the reader of its file applies it to its output.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from otel_train import catalog
from otel_train.catalog import Metric
from otel_train.model import roles

VALUE = "value"  # the role of a number that has no other
METRICS: dict[str, Metric] = {
    roles.LOSS: catalog.LOSS,
    roles.EPOCH: catalog.EPOCH,
    roles.LEARNING_RATE: catalog.LEARNING_RATE,
    roles.GRADIENT_NORM: catalog.GRADIENT_NORM,
    VALUE: catalog.VALUE,
}
# The limit is for each phase, so that statistics of every layer leave room for the results of an evaluation.
MAX_VALUES_OF_A_PHASE = 100


class Figure(NamedTuple):
    role: str
    phase: str = catalog.TRAIN
    name: str = ""  # of a value

    @property
    def labels(self) -> dict[str, str]:
        labels = {"name": self.name, "phase": self.phase}
        return {label: labels[label] for label in METRICS[self.role].labels}


def figure_of(role: str | None, phase: str, name: str) -> Figure:
    """Return the figure that a reported number stands for. Steps, rates and memory are the rank's own to measure."""
    if role == roles.LOSS:
        return Figure(role, phase)
    return Figure(role) if role in METRICS else Figure(VALUE, phase, name)


def is_lacking(figure: Figure, given: Collection[Figure]) -> bool:
    """Whether a source may add this figure to those that the rank has so far."""
    if figure.role != VALUE:
        return figure not in given
    names = [other.name.lower() for other in given if other[:2] == figure[:2]]
    return len(names) < MAX_VALUES_OF_A_PHASE and figure.name.lower() not in names
