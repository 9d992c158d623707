"""What to do with lines of one shape."""

from __future__ import annotations

import functools
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from otel_train import catalog
from otel_train.logs.formats import FORMATS
from otel_train.logs.formats.format import GENERAL, Format, pattern
from otel_train.logs.layout import Field, Layout
from otel_train.logs.text import columns, durations, failures, introductions
from otel_train.logs.text.fields import find_fields, phase_of_line
from otel_train.logs.text.shapes import place_of, shape_of
from otel_train.model import roles as role
from otel_train.model.vocabulary import PHASES

_LONGEST_CACHED = 4096

_BAR = r"(?:#%\|[^|]{0,400}\| *(#)/(#)|(#)it) \[[^\],]{0,40}"
_REWRITES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"[Ee]poch(?:\((\w+)\))?:? {0,9}\[ *(#(?:/#)?)\] {0,2}\[ *(#/ *#)\]": r"\1, epoch: \2, batch: \3",
    # Counters that have no key: those of timm, Swin, mmengine, and PyTorch's tutorials and examples.
    r"\bTrain: (#) \[ *(#/ *#) \( *#%\)\]": r"Train, epoch: \1, batch: \2, ",
    r"(?<![\w\]])\[ *(#(?:/#)?)\]\[ *(#/ *#)\]": r", epoch: \1, batch: \2, ",
    r"^\[(#), +(#)\] (?=loss)": r"epoch: \1, batch: \2, ",
    r"\bIter\((\w{1,12})\) {0,9}\[ *(#/ *#)\]": r"\1, iter: \2, ",
    r"(#/ *#) batches \|": r"batch: \1 |",
    r"(#)/ *(#) tok/s": r", source tok/s: \1, target tok/s: \2",
    r"(?i)(acc(?:uracy)?[:=]? {0,9})#/ *# ?\( *(#) ?%\)": r"\1\2%",
    r"\[ *(#)/ *(#) \( ?#%\)\]": r", samples: \1, ",
    r"(?i)\bend of (epoch +#)": r"\1",
    r"\bThe grad(?:ient)? norm is ": "grad_norm: ",
    r"(?i)\bloss train:? (-?#),? val(?:id)?:? (-?#)": r"train_loss: \1, val_loss: \2",
    # A counter between a loss and its value.
    r"(?i)(?<!best )(?<!lowest )\b(?!best|lowest)((?:\w{1,12} )?loss)(?: \([^()]{1,30}\))? (?:at|after|for|in) "
    r"(step|epoch|iter|iteration|batch) (#(?:/#)?)(?::| is) +(?=-?#)": r"\2: \3, \1: ",
    r"\bTrain loss (#) (-?#) Grad Norm": r"step: \1, loss: \2, grad_norm:",
    r"(?i)\b(validation loss) #: +(?=-?#)": r"\1: ",
    r"(?i)\bloss #: +(?=-?#)": "loss_part: ",
    r"(?i)\blosses:? ?\[((?:-?#, ){1,40}-?#)\]": lambda listed: (
        "loss_part: " + listed[1].replace(", ", ", loss_part: ")
    ),
    r"\bEpoch:\[(#/#)\]\((#/#)\)": r"epoch: \1, batch: \2, ",
    r"(Epoch: #), Steps: # (?=\| Train Loss)": r"\1 ",  # In Informer this is the length of an epoch.
    r"Computation: (#) steps/s": r"samples/s: \1",  # In rsl_rl these are the environments' steps.
}
_FINISHED = re.compile(
    r"(?:^|[|\]:-] ?)\W{0,20}(?:training (?:is |has )?(?:finished|completed?|done|ended)(?: successfully)?"
    r"|(?:finished|done|completed|end of) training|train success)(?:\W*$|[.!]| in (?!epoch)| after | at )"
    r"|`Trainer\.fit` stopped|(?:^|[|\]:-] )(?:saving (?:the )?final model\b|training time \|$)",
    re.IGNORECASE,
)
_STAGES = {
    catalog.EVALUATING: r"(?i)\b((running|start|starting|begin) (eval|valid)|validate epoch|(evalu|valid)ating)",
    catalog.CHECKPOINTING: r"(?i)\bsav(?:e|ing) (?:the |a |model |full )?(?:checkpoint|ckpt)",
}
_SAVED = re.compile(r"(?i)\b(?:saved|finished saving) (?:the |a |model )?checkpoint|\bcheckpoint saved")
_CONFIGURATION = re.compile(
    r"(?i)Namespace\(|\w(?:Arguments|Config)\(|\b(?:args|overrides|config|hyper-?parameters|hparams)\W{0,3}[:={]"
)
_WORTH_A_LOOK = re.compile(
    r"(?i)loss|step|epoch|iter|\blr|cost|norm|mem|it/s|s/it|\?it|/s\b|/sec|merge|eval|val|test|train|sav|checkpoint|size|freq"
    r"|batch|xent|nll|vram|exiting"
)
_EPOCH_HEADING = r"(?i)^\W{0,80}epoch[ :\[]{0,9}(#)(?: ?(?:/|of) ?(#))?\W*$"
_PHASE_HEADING = re.compile(
    rf"(?i)(?:.{{0,120}}[|\]-] )??\W{{0,80}}({'|'.join(PHASES)})(?: (?:results?|metrics|summary|error))?\W{{0,80}}"
)
_UNREADABLE_LOSS = (
    r"""(?i)(?:^|[^\w\s/.] ?|# |  |\t)(?:train[_ /])?loss['"]? ?[:=] ?(?![\s'"]*(?:none|null|n/a|-+(?!\S)|-+,|$))"""
)
_ANNOUNCED_NAN = re.compile(
    r"(?i)\b(?:nan|inf|infinite|non-?finite)(?:(?: or |/)inf)? loss"
    r"(?: (?:was )?(?:detected|encountered|found|at)\b|[,!])"
    r"|\b(?:nan|inf) (?:detected|encountered|found) in (?:the )?loss\b"
    r"|\b(?:detected|encountered|found|got) (?:a )?(?:nan|inf|non-?finite)(?:(?: or |/)inf)? (?:in )?loss\b"
)
# With these, the words about a NaN are a denial, a condition or the name of a count.
_NO_ANNOUNCEMENT = re.compile(r"(?i)\b(?:no|if|when|unless|on)\b[\w ]{0,20}\b(?:nan|inf|non-?finite)|(?:ed|found): ?\0")
# A rank with no space before its number is part of the shape. A GPU's number is the best that such a line has.
RANK_TAG = re.compile(r"(?i)[\[(](?:rank[_-]?|gpu[ :]?)([0-9]{1,7})[\])]|(?:^|\| |- )rank[_-]?([0-9]{1,7})(?=[: ])")
_NO_PHASE = re.compile(
    r"(?i)end|finished|done|completed?|avg|average|mean|total|final|last|the|warmup|\w*(train|tun)\w*"
)
_ASIDES = {role.GRADIENT_NORM, role.STEP_TIME, *role.MEMORY, *role.RATES}
_POSITION = {role.STEP, role.BATCH}
# Each part of the loss has a line of its own there.
_INDENTED = replace(GENERAL, lone_losses=False)


@dataclass
class Plan:
    may_fail: bool = False
    excuses: bool = False  # a traceback that follows it
    may_introduce: bool = False  # it speaks of an error, so a rank that it names may own the traceback that follows
    layout: Layout | None = None
    aside: bool = False
    redrawn: bool = False
    untitled_bar: tuple[int, int] | None = None  # the places of its count and total
    # Numbers that hold for later lines: their format's name, and each one's role and place.
    settings: list[tuple[str, str, int]] = field(default_factory=list)
    stage: str | None = None
    finished: bool = False
    ends_epoch: bool = False
    has_duration: bool = False
    has_rank_tag: bool = False
    unreadable_loss: bool = False
    announces_nan: bool = False
    heading: Layout | None = None  # of a line that further lines of figures may continue
    header: list[list[str]] = field(default_factory=list)  # the names of a table's columns
    # A checksum of the words before the loss, less the word for training.
    training_words: int | None = None
    # For a line with no known phase: each of those words, by the checksum of the others.
    unknown_words: dict[int, str] = field(default_factory=dict)


def plan_for(key: str) -> Plan:
    return _cached_plan(key) if len(key) <= _LONGEST_CACHED else _plan(key)


@functools.lru_cache(maxsize=256)
def layout_in_block(key: str, phase: str, indented: bool) -> Layout | None:
    """Return the layout of a line of figures under a heading of `phase`, or None if it is no such line."""
    shape = shape_of(key)
    if len(key) > _LONGEST_CACHED or _CONFIGURATION.search(shape) or _format_of(shape) is not GENERAL:
        return None
    fields = list(find_fields(_rewritten(shape, GENERAL), {}))
    own_phase = None if phase == catalog.TRAIN or any(one.meaning.phase for one in fields) else phase
    return Layout(fields, own_phase or phase_of_line(shape), _INDENTED if indented else GENERAL) if fields else None


def _plan(key: str) -> Plan:
    plan = Plan(may_fail=bool(failures.HINT.search(key)), excuses=failures.excuses_a_traceback(key))
    plan.may_introduce = bool(introductions.HINT.search(key, 0, 200))
    plan.has_duration, plan.has_rank_tag = (
        bool(durations.HINT.search(key)),
        bool(RANK_TAG.search(key.replace("\0", "0"))),
    )
    if not _WORTH_A_LOOK.search(key):
        return plan
    plan.header = columns.header_in(key)
    shape = shape_of(key)
    format = _format_of(shape)
    if format is GENERAL or format.finished:
        _find_markers(plan, shape, FORMATS if format is GENERAL else (format,))
    if format is not GENERAL:
        # Such a line can hold any word, but only as a name or as text from the corpus.
        plan.may_fail = plan.may_fail and bool(re.match(r"\W*[\w.]{1,200}(Error|Exception): |ERROR", shape))
    shape = _rewritten(shape, format)
    if bar := pattern(_BAR).search(shape):
        shape = _without_bar(plan, shape, bar)
    fields = list(find_fields(shape, format.keys))
    layout = Layout(fields, phase_of_line(shape), format)
    if format is GENERAL and _CONFIGURATION.search(shape):
        return plan
    if role.LOSS not in layout.roles:
        plan.announces_nan = bool(format is GENERAL and _ANNOUNCED_NAN.search(key) and not _NO_ANNOUNCEMENT.search(key))
        plan.unreadable_loss = bool(layout.roles & _POSITION and pattern(_UNREADABLE_LOSS).search(shape))
        plan.heading = _heading(layout, shape, plan.stage) if format is GENERAL and not plan.redrawn else None
    elif format is GENERAL and layout.phase == catalog.TRAIN and layout.roles & {*_POSITION, role.EPOCH}:
        _note_words(plan, shape, fields)
    if plan.unreadable_loss or _is_record(layout, shape, plan.redrawn):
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


def _format_of(shape: str) -> Format:
    return next((one for one in FORMATS if pattern(one.lines).search(shape)), GENERAL)


def _rewritten(shape: str, format: Format) -> str:
    for old, new in (*format.rewrites.items(), *_REWRITES.items()):
        shape = pattern(old).sub(new, shape)
    return shape


def _heading(layout: Layout, shape: str, stage: str | None) -> Layout | None:
    if stage == catalog.EVALUATING:
        return Layout((), catalog.EVAL if layout.phase == catalog.TRAIN else layout.phase, GENERAL)
    if named := _PHASE_HEADING.fullmatch(shape):
        return Layout((), PHASES[named[1].lower()], GENERAL)
    # An indented counter may be part of a printed configuration, unless it has its total, as in "step 7/100".
    may_head = layout.roles & {role.TOTAL_STEPS, role.TOTAL_BATCHES} or not shape.startswith(("  ", "\t"))
    return layout if may_head and layout.roles & {*_POSITION, role.EPOCH} else None


def _note_words(plan: Plan, shape: str, fields: list[Field]) -> None:
    """Prepare to tell a line that has some other word where training's lines say "train"."""
    words = re.findall("[a-z]{2,20}", shape[:400].lower().partition("loss")[0])[:16]
    for index, word in enumerate(words[:-1]):
        others = zlib.crc32(" ".join((*words[:index], "*", *words[index + 1 :])).encode())
        if PHASES.get(word) == catalog.TRAIN:
            plan.training_words, plan.unknown_words = others, {}
            return
        if not _NO_PHASE.fullmatch(word) and all(one.meaning.phase is None for one in fields):
            plan.unknown_words[others] = word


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
    if layout.has_loss_parts and roles & {*_POSITION, role.EPOCH}:
        return True
    if in_bar:
        return False
    if layout.phase != catalog.TRAIN:
        return layout.has_values and (bool(roles & {*_POSITION, role.EPOCH}) or layout.format is not GENERAL)
    return bool(roles & _POSITION and (roles & {role.LEARNING_RATE, *_ASIDES} or _has_losses(shape)))


def _has_losses(shape: str) -> bool:
    return bool(pattern(r"(?i)(?<!best.)loss\w{0,40}['\"]? ?[:=] ?-?#").search(shape))
