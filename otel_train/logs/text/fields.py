"""Finds each number's key, total, unit and phase in a line's shape."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from otel_train.logs.formats.format import pattern
from otel_train.logs.layout import Field
from otel_train.logs.text.shapes import place_of
from otel_train.model import roles as role
from otel_train.model.vocabulary import MULTIPLES, PHASE_KEYS, PHASES, Meaning, meaning, printed_meaning

_VALUE = pattern(
    r"(?P<sign>-?)(?P<number>#)(?:(?P<own_times>[kKM])?(?: {0,9}/ {0,9}| of )(?P<total>#))?"
    r"(?:(?P<times>[kKM])(?= \w{1,12}/s))?"
    r"(?: ?(?P<unit>[\wµμ.]{1,12}/(?:s|sec|second|it|step|batch)(?:/\w{1,6})?\b(?! ?[:=])|%"
    r"|(?:[nuµμm]?s|secs?|seconds?|min|[kKMGT]i?[Bb]|(?<! )[kKMG])\b(?![/:=])))?"
)
# From the end of a key to its number.
_SEPARATOR = re.compile(r"""['"]?(?: {0,40}(?P<sign>[:=：])| is| |\[)[\s'"\[(+]{0,24}$""")  # noqa: RUF001
_WORD = r"[^\s,;|:=：，{}\[\]()'\"<>]{1,200}"  # noqa: RUF001
_KEY = re.compile(rf"(?:{_WORD} ){{0,6}}{_WORD}(?: ?\([\w/%]{{1,20}}\))?$")
_KEY_LENGTH = 260
_SOME_PHASE = re.compile(rf"(?<![\w/.-])({'|'.join(PHASES)})(?![\w/.-])", re.IGNORECASE)
_STATED_PHASE = re.compile(rf"""\b(?:{"|".join(PHASE_KEYS)})['"]? ?[:=] ?['"]?({"|".join(PHASES)})\b""", re.IGNORECASE)
# Words after which "step" or "epoch" is not where training stands.
_NOT_HERE = re.compile(
    r"per|warmup|max|min|save|best|num|every|last|next|from|to|until|start|of|accumulation"
    r"|lora|ema|swa|mean|avg|average|median|effective|reciprocal",
    re.I,
)
_FILLER = re.compile(r"at|for|in|the|set|info|result|results|summary|finished|done|-+|\W+|/\S+", re.IGNORECASE)
# What follows these words is from an earlier evaluation.
_BEST = re.compile(
    r"(?<![\w/.-])(?:best|lowest)(?:(?![\w/.-])|_(?:epoch|step|iter))"
    r"|(?P<in_key>(?<![a-z])best_|_best\b|\b(?:prev|previous|min|minimum) (?=(?:val|eval|dev|test|train|loss)))",
    re.I,
)
_WHEN = re.compile(r"(?i)(?:\(|@|\b(?:at|in|on|from|after)) ?\w{1,12}\W{0,3}$")
# With one of these behind it, a number is a name or has an unknown scale: 3e19ab2, 7b-chat, 5m.
_NO_QUANTITY = re.compile(r"[a-zA-Z]{1,9}(?:\d|-[a-z])|m\b")
_SCORE = re.compile(r"(?i)acc|top-?\d|precision|recall|error|^(test|val\w*|eval)$")


def phase_of_line(shape: str) -> str | None:
    """The phase that a line states as a field, as JSON does."""
    stated = _STATED_PHASE.search(shape)
    return PHASES[stated[1].lower()] if stated else None


def find_fields(shape: str, own_keys: Mapping[str, str]) -> Iterator[Field]:
    """A phase that stands as a word of its own holds for the rest of the line."""
    position, phase = 0, None
    has_role = only_recalls = after_best = False
    for value in _VALUE.finditer(shape):
        before, position = shape[position : value.start()], value.end()
        if words := _SOME_PHASE.findall(before):
            phase = PHASES[words[-1].lower()]
        unit, total = value["unit"] or "", place_of(value["total"]) if value["total"] else None
        known = _meaning_before(before[-_KEY_LENGTH:], own_keys, value.start() == len(before))
        if "/" in unit and not (known and known.role):
            known, unit = _meaning_of_unit(unit) or known, unit.partition("/")[0]
        best = _BEST.search(before)
        only_recalls = only_recalls or bool(best and not best["in_key"] and not has_role)
        is_when = after_best and bool(_WHEN.search(before[-40:]))
        after_best = bool(best) or is_when
        if only_recalls or after_best:
            known = known._replace(role=None) if known and _BEST.search(known.name) else None
        has_role = has_role or bool(known and known.role not in (None, role.RANK))
        # The 9870 of "Accuracy: 9870/10000" is no accuracy, and "Test: [7/48]" counts batches.
        if (
            known
            and not known.role
            and (_NO_QUANTITY.match(shape, position) or (value["total"] and _SCORE.search(known.name)))
        ):
            continue
        # "0,5" has a decimal comma or is a list, and neither is 0.
        if known and not pattern(",#").match(shape, position):
            factor = (-1.0 if value["sign"] else 1.0) * MULTIPLES.get(value["times"] or value["own_times"], 1.0)
            # In "900/10k" the letter is the total's alone.
            unit, total_factor = ("", MULTIPLES[unit]) if value["total"] and unit in MULTIPLES else (unit, 1.0)
            known = known._replace(phase=known.phase or phase)
            yield Field(known, place_of(value["number"]), total, unit.partition("/")[0], factor, total_factor)


def _meaning_before(before: str, own_keys: Mapping[str, str], first: bool) -> Meaning | None:
    separator = _SEPARATOR.search(before)
    key = separator and _key_at_end(before[: separator.start()])
    if not separator or not key:
        return None
    words = key.split(" ")
    # Words that lead up to the key, as in "Evaluation result for step", are no part of it.
    while len(words) > 1 and (
        _FILLER.fullmatch(words[0]) or (words[0].lower() in PHASES and _FILLER.fullmatch(words[1]))
    ):
        del words[0]
    # A word that begins with a slash is the unit of the number before it.
    if not any(map(str.isalpha, words[-1])) or words[-1].startswith("/"):
        return None
    whole = printed_meaning(" ".join(words), own_keys)
    if whole.role and (separator["sign"] != "=" or whole.role != role.LOSS or len(words) == 1 or whole.grade < 3):
        return whole
    last = printed_meaning(words[-1], own_keys)
    if len(words) > 1 and last.role in (role.STEP, role.EPOCH, role.RANK, role.BATCH):
        return whole._replace(role=None) if _NOT_HERE.fullmatch(words[-2]) else last
    if separator["sign"] == "=" or (len(words) > 1 and words[-1].lower().endswith("_loss")):
        return last
    # With no sign between them, only a single word is taken for a key, or one with its phase, as in "valid ppl 250".
    is_short = len(words) == 1 or (len(words) == 2 and words[0].lower() in PHASES)
    return whole if separator["sign"] or (is_short and not first) else None


def _key_at_end(text: str) -> str | None:
    # Searching from each position in turn would be quadratic.
    start = max(text.rfind(mark, 0, len(text) - 1) for mark in (",", ";", "|", ":", "=", "  ", " - ", "\t")) + 1
    match = _KEY.search(text, start)
    return match[0] if match else None


def _meaning_of_unit(unit: str) -> Meaning | None:
    """For a speed with no key: 812us/step, 2.1s/it, 60it/s."""
    amount, _, per = unit.partition("/")
    if per in ("it", "step", "batch"):
        return Meaning("step_time", role=role.STEP_TIME, unit=amount)
    known = meaning(unit, {})
    return known if known.role else None
