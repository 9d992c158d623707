"""Turns a trainer's lines into records, with what earlier lines said."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from otel_train import catalog
from otel_train.logs.formats.custom import CustomFormat
from otel_train.logs.keyed import parse_number
from otel_train.logs.record import Record
from otel_train.logs.text import columns, durations, objects, shapes
from otel_train.logs.text.blocks import Blocks
from otel_train.logs.text.custom import read_custom
from otel_train.logs.text.dicts import Dicts
from otel_train.logs.text.failures import Failures
from otel_train.logs.text.own_lines import is_own_line
from otel_train.logs.text.plans import RANK_TAG, Plan, plan_for
from otel_train.logs.text.prefixes import Line
from otel_train.model import roles as role
from otel_train.model.endings import COMPLETED

MAX_SPEAKERS = 4096
# A console has the lines of all ranks, so its first need not be in a rank's own file.
_FINGERPRINTS = 32
# An object in an error's message is left as it is.
_JSON = re.compile(r'(?![^{]{0,200}(?:Error|Exception))[^{]{0,200}\{ ?"')
_RAY_WORKER = re.compile(r"\bip=([^,]{1,45}), pid=(\d{1,9})\) world_rank=(\d{1,7})")
_RAY_OWN_RANK = re.compile(r"process group for: \S{1,80} \[rank=(\d{1,7})")


class Messages:
    def __init__(self, state: dict[str, Any], custom: Sequence[CustomFormat]) -> None:
        self._state = state
        self._custom = custom
        self._failures = Failures(state)
        self._blocks = Blocks(state)
        self._dicts = Dicts(state)
        self._settings: dict[str, dict[str, float]] = state.setdefault("settings", {})
        self._ranks: dict[str, int] = state.setdefault("ranks", {})  # by srun's label or Ray's worker

    def read(self, line: Line) -> list[Record]:
        if is_own_line(line.text, self._state):
            return []
        if self._custom and (records := read_custom(self._custom, line.text)):
            return self._read_plain(line, records)
        return [record for whole in self._dicts.join(line) for record in self._read_built_in(whole)]

    def _read_built_in(self, line: Line) -> list[Record]:
        if "header" in self._state and (row := columns.as_keyed_line(self._state["header"], line.text)):
            return self._read_plain(line._replace(text=row), [])
        if line.text.startswith(("|", "│")) and (row := columns.boxed_figure(line.text)):
            records = self._read_plain(line._replace(text=row), [])
            # In a box whose names are sorted, the step comes after the loss.
            step = parse_number(row.removeprefix("step: "))
            return self._attributed([Record(numbers={role.STEP: step.value})], line) if step else records
        if '"' in line.text and _JSON.match(line.text) and (texts := objects.plain_lines(line.text)):
            return [record for text in texts for record in self._read_plain(line._replace(text=text), [])]
        return self._read_plain(line, [])

    def _read_plain(self, line: Line, records: list[Record]) -> list[Record]:
        """Read a line of keys and numbers. `records` are those that a user's pattern has found in it."""
        key, printed = shapes.split(line.text)
        plan = plan_for(key)
        if plan.has_duration:
            key, printed = shapes.split(durations.in_seconds(line.text))
            plan = plan_for(key)
        speaker, introduced = line.speaker, self._state.pop("introduced", {})
        if plan.has_rank_tag and line.rank is None and line.label is None and (tag := RANK_TAG.search(line.text)):
            line = line._replace(rank=int(tag[1] or tag[2]))
        if records or (plan.layout and not plan.aside and not plan.may_fail and not line.text.startswith("  ")):
            self._failures.give_up(speaker)
        elif plan.may_fail or self._failures.in_traceback(speaker):
            failure = self._failures.read(
                line.text, speaker, self._state.get("warned") == speaker, introduced.get(speaker)
            )
            if failure or self._failures.in_traceback(speaker):
                return self._attributed([failure] if failure else [], line)
        self._state["warned"] = speaker if plan.excuses else None
        if plan.may_introduce:
            self._state["introduced"] = {speaker: self._failures.introduced_rank(line.text, speaker)}
        if "rank=" in key:
            self._learn_ray_rank(line)
        if plan.header:
            self._state["header"] = plan.header
        if not records:
            continued = self._blocks.read(plan, key, printed, line, speaker)
            records = self._follow(plan, printed, line) if continued is None else self._with_heading(continued)
        if plan.announces_nan:
            place = plan.heading.records(shapes.as_floats(printed)) if plan.heading else []
            phase, numbers = (place[0].phase, place[0].numbers) if place else (catalog.TRAIN, {})
            records = [*records, Record(phase, numbers, announces_nan=True)]
        return self._attributed(records, line)

    def _with_heading(self, records: list[Record]) -> list[Record]:
        for record in records:
            if record.phase == catalog.TRAIN:
                record.numbers = self._settings.get("", {}) | record.numbers
        return records

    def _follow(self, plan: Plan, printed: list[str], line: Line) -> list[Record]:
        records: list[Record] = []
        if plan.layout or plan.settings or plan.untitled_bar:
            numbers = shapes.as_floats(printed)
            for format_name, name, place in plan.settings:
                self._settings.setdefault(format_name, {})[name] = numbers[place]
                self._state.pop("epoch_over", None)
            if plan.layout:
                records = plan.layout.records(numbers)
                self._complete(records, plan, printed, line)
            elif plan.untitled_bar:
                records = self._read_bar(*(numbers[place] for place in plan.untitled_bar))
        if plan.stage or plan.ends_epoch:
            records.append(Record(aside=True, stage=plan.stage, ends_epoch=plan.ends_epoch))
        if plan.finished:
            records.append(Record(ending=COMPLETED))
        return records

    def _complete(self, records: list[Record], plan: Plan, printed: list[str], line: Line) -> None:
        assert plan.layout
        format = plan.layout.format
        records[0].unreadable_loss = plan.unreadable_loss
        if plan.training_words is not None:
            self._state["training_words"] = plan.training_words
        elif word := plan.unknown_words.get(self._state.get("training_words", -1)):
            records[0].phase = word
        for record in records:
            numbers = record.numbers
            record.aside, record.redrawn = plan.aside, plan.redrawn or format.redraws
            if format.placeholder_loss is not None and numbers.get(role.LOSS) == format.placeholder_loss:
                del numbers[role.LOSS]
            if format.headed_epochs and self._follows_the_epoch(record):
                record.phase, record.aside = catalog.EVAL, role.LOSS not in numbers
            if plan.aside or record.phase != catalog.TRAIN:
                continue
            if self._settings:
                record.numbers = numbers = {
                    **self._settings.get("", {}),
                    **self._settings.get(format.name, {}),
                    **numbers,
                }
            if format.first_epoch is not None:
                numbers[role.FIRST_EPOCH] = format.first_epoch
            if format.mirrored and (count := self._state.get("fingerprints", 0)) < _FINGERPRINTS:
                self._state["fingerprints"] = count + 1
                record.fingerprint = f"{format.mirrored == 'with its time' and line.time} {printed[-7:]}"
            if format.steps_in_bar and (bar := self._state.get("last_bar")):
                self._state["training_bar"] = numbers[role.TOTAL_STEPS] = bar[1]
                numbers.setdefault(role.STEP, bar[0])

    def _follows_the_epoch(self, record: Record) -> bool:
        """A bar that begins with no new heading is that of an evaluation or a prediction."""
        batch, total = record.numbers.get(role.BATCH), record.numbers.get(role.TOTAL_BATCHES)
        over = self._state.get("epoch_over")
        if over is not None and batch is not None and (batch, total) != (over, over):
            self._state["epoch_over"] = -1
            return True
        if batch is not None and batch == total:
            self._state["epoch_over"] = total
        return False

    def _read_bar(self, count: float, total: float) -> list[Record]:
        """The bar that a loss was printed through is training's. Other untitled ones are evaluation's."""
        self._state["last_bar"] = [count, total]
        training = self._state.get("training_bar")
        if training is None:
            return []
        if total == training:
            return [Record(numbers={role.STEP: count, role.TOTAL_STEPS: total}, redrawn=True)]
        return [Record(catalog.EVAL, {role.DONE: count, role.TOTAL: total}, redrawn=True)]

    def _attributed(self, records: list[Record], line: Line) -> list[Record]:
        launched = line.rank
        if launched is None and line.worker:
            launched = self._ranks.get(line.worker)
        elif launched is None and line.label is not None:
            launched = self._from_label(line.label, records)
        stated = next((record.numbers[role.RANK] for record in records if role.RANK in record.numbers), math.nan)
        for record in records:
            record.time = line.time or record.time
            if 0 <= stated < 10**7:
                record.rank = int(stated)
            # A rank in an error message may be that within a subgroup.
            elif launched is not None and not (record.from_launcher and record.rank is not None):
                record.rank = launched
        return records

    def _from_label(self, label: int, records: list[Record]) -> int | None:
        """In "100: loss 0.3" the number is the step, unless it has labelled another line before."""
        placed = any(name in record.numbers for record in records for name in (role.STEP, role.BATCH, role.EPOCH))
        if str(label) not in self._ranks and not placed and records and role.LOSS in records[0].numbers:
            records[0].numbers[role.STEP] = label
            return None
        self._remember(str(label), label)
        return label

    def _learn_ray_rank(self, line: Line) -> None:
        if listed := _RAY_WORKER.search(line.text):
            # A worker on the driver's own node is printed without its address.
            for address in (listed[1], None):
                self._remember(f"{address} {listed[2]}", int(listed[3]))
        elif line.worker and (own := _RAY_OWN_RANK.search(line.text)):
            self._remember(line.worker, int(own[1]))

    def _remember(self, speaker: str, rank: int) -> None:
        if len(self._ranks) < MAX_SPEAKERS:
            self._ranks[speaker] = rank
