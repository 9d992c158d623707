"""What a key means, in a line, a table's header, a TensorBoard tag or a logger's call alike."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from otel_train import catalog
from otel_train.model import roles as role

PHASES = {
    **dict.fromkeys(("train", "training", "trn"), catalog.TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validating", "validation", "dev"), catalog.EVAL),
    **dict.fromkeys(("eval", "evaluate", "evaluating", "evaluation"), catalog.EVAL),
    **dict.fromkeys(("cv", "vali", "vld", "valset", "devset", "heldout", "holdout"), catalog.EVAL),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
# A column or a field of one of these names states the phase.
PHASE_KEYS = ("phase", "mode", "split", "stage")

_PER_SECOND = "_(per_)?s(ec|econd)?(_(per_)?(gpu|device|p))?"
_DEVICE = "((gpu|cuda|device)_)?"
_PEAK = f"{_DEVICE}(max|peak)_?{_DEVICE}"
_ALLOCATED = "(mem(ory)?_?alloc(ated)?|alloc(ated)?_mem(ory)?)"
_RESERVED = "(mem(ory)?_?reserved|reserved_mem(ory)?)"
# Each is matched against a whole key in lower case, with `_` between its words and without its phase.
_KEYS = {
    role.RANK: "(global_|world_)?rank",
    role.STEP: "(global_?|total_|current_|cur_|optimizer_)?step(_max_steps)?|num_updates?|updates|(current_)?steps",
    role.BATCH: "batch(_idx|_id)?|mini_?batch",
    role.EPOCH: "(current_|cur_)?epoch",
    role.TOTAL_STEPS: "(total|max)_steps",
    role.TOTAL_EPOCHS: "total_epochs",
    role.LEARNING_RATE: "(cur_|current_|last_|optim_|optimizer_|epoch_)?(lr|learning_?rate)",
    role.GRADIENT_NORM: "(total_|global_)?(grad|gradient)s?_?(global_|l2_|total_)?norm|global_norm|gnorm|grdn",
    role.TOKEN_RATE: f"(tok|tokens?|words){_PER_SECOND}|tps|wps",
    role.SOURCE_RATE: f"source_(words|tokens){_PER_SECOND}|words_per_sec_source",
    role.TARGET_RATE: f"target_(words|tokens){_PER_SECOND}|words_per_sec_target",
    role.SAMPLE_RATE: f"(samples?|sequences|images|imgs?|examples){_PER_SECOND}|(avg_)?ips|(curr)?samplespersec",
    role.STEP_RATE: f"((global_)?steps?|it|iters?|batch(es)?){_PER_SECOND}|ups",
    role.STEP_TIME: "(per_|avg_|average_)?step_time|(avg_)?batch_cost"
    "|(average_|elapsed_)?time_per_(step|iter|iteration)",
    role.MFU: "mfu",
    role.GPU_USAGE: f"(gpu|cuda)_mem(ory)?(_used|_usage)?|vram|{_DEVICE}{_ALLOCATED}",
    role.GPU_PEAK: f"gpu_peak|{_PEAK}(mem(ory)?|vram|{_ALLOCATED})|(gpu|cuda)_mem(ory)?_peak",
    role.GPU_CACHE: f"gpu_cache|{_DEVICE}{_RESERVED}",
    role.GPU_CACHE_PEAK: f"gpu_cache_peak|{_PEAK}{_RESERVED}",
}
_ROLES = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _KEYS.items()))
# It counts steps, unless the line has a step as well.
ITERATION = re.compile("it|itr|iters?|iterations?|update")

# From the batch's own loss to what is the main one only if there is no other.
_LOSS_GRADES = tuple(
    map(
        re.compile,
        (
            "(batch_|step_|cur_|current_|metrics_)?loss(_step|_batch)?",
            "(total_|lm_|reduced_|generator_|gen_(?=loss_total))?loss(es)?(_total|_all|_train_total)?(_value)?"
            "|loss(es)?_total_?loss",
            "(avg|average|mean|running|epoch|smoothed)_loss|loss_(avg|mean|epoch)|cost"
            "|xent(ropy)?|cross_?entropy(_?loss)?",
            r"(?!(best|min|max|lowest|last|prev|previous|final|initial)(_|loss))\w{1,60}_?loss"
            "|nll|loss_(ce|ctc|mse|nll|lm|mlm|xent)",
        ),
    )
)
ONLY_IF_ALONE = len(_LOSS_GRADES) - 1
# Names such as Loss_D, l_pix and mse are too vague to be the loss, but a NaN under one is still that of a loss.
_LOSS_PART = re.compile(
    r"(loss_?|l_)(?!\w*(less|scal|weight|coef|factor|ratio|std|var|min|max|best|diff|delta))\w{1,40}"
    "|r?mse|mae|bce|elbo"
)

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "min": 60.0}
_SECONDS |= dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0)
# Trainers divide by 1024 and print GB.
_BYTES = {f"{letter}{end}": 1024.0**power for power, letter in enumerate("kmgt", 1) for end in ("b", "ib")}
_BYTES["bytes"] = 1.0
UNITS = _SECONDS | _BYTES
MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6}


class Meaning(NamedTuple):
    name: str  # as printed, less its phase and unit
    phase: str | None = None
    role: str | None = None
    grade: int = 0
    unit: str = ""  # where the key holds it


_UNIT_IN_KEY = re.compile(r"(.*[^\s_])[\s_]*(?:[(\[](\w+|%)[)\]]|[_ /](ms|[mg]i?b|bytes))", re.IGNORECASE)
_PHASE_FIRST = re.compile(r"([a-zA-Z][a-z]+|[A-Z]+)(?:[\s_/.-]+|(?<=[a-z])(?=[A-Z]))(.+)")
_PHASE_WITHIN = re.compile(r"(?i)((?:avg|average|mean|reduced|running|total|epoch)[\s_])([a-z]+)[\s_](loss)")
_PHASE_LAST = re.compile(r"(.+)[\s_/.-]([a-z]+)", re.IGNORECASE)


def meaning(key: str, own_keys: Mapping[str, str]) -> Meaning:
    """`own_keys` are a format's: each gives a role, or another name, or itself to stay a plain value."""
    bare, unit, phase = key, "", None
    if with_unit := _UNIT_IN_KEY.fullmatch(key):
        bare, unit = with_unit[1], (with_unit[2] or with_unit[3]).lower()
    name = key
    if simplified(bare) not in own_keys:
        first, last = _PHASE_FIRST.fullmatch(bare), _PHASE_LAST.fullmatch(bare)
        if first and first[1].lower() in PHASES and first[2].lower() not in ("time", "runtime"):
            phase, name, bare = PHASES[first[1].lower()], key[first.start(2) :], first[2]
        # After a name, "cv" is a coefficient of variation.
        elif last and last[2].lower() in PHASES and last[2].lower() != "cv":
            phase, name, bare = PHASES[last[2].lower()], last[1] + key[last.end() :], last[1]
        elif (within := _PHASE_WITHIN.fullmatch(bare)) and within[2].lower() in PHASES:
            phase, bare = PHASES[within[2].lower()], within[1] + within[3]
    simple = simplified(bare)
    if (own := own_keys.get(simple)) is not None:
        is_role = own in _ROLE_NAMES
        return Meaning(name if is_role or own == simple else own, phase, own if is_role else None, 0, unit)
    if unit in (*_SECONDS, "t") and simple in ("step", "batch", "epoch", "iter", "iteration"):
        return Meaning(name, phase, unit=unit)  # As in "Batch (t)", this is a time and no counter.
    if known := _ROLES.fullmatch(simple):
        return Meaning(name, phase, known.lastgroup, 0, unit)
    if ITERATION.fullmatch(simple):
        return Meaning(name, phase, role.STEP, 1)
    # One for each optimizer or group, as in lr-Adam or optim0_lr0.
    if re.fullmatch(r"(optim\d_)?lr\d?(_(pg_?\d|\d|adam\w*|sgd|rmsprop|lamb|lion|ada\w+))*", simple):
        return Meaning(name, phase, role.LEARNING_RATE, 1)
    for grade, pattern in enumerate(_LOSS_GRADES):
        if pattern.fullmatch(simple):
            # "train loss" beside a plain "loss" is the epoch's mean.
            plain = grade == 0 and (phase != catalog.TRAIN or simple != "loss")
            return Meaning(name, phase, role.LOSS, grade if plain else max(grade, 1))
    return Meaning(name, phase, unit=unit)


# These sections hold figures of the whole run. Any other may be one layer or one data set.
_SECTIONS = re.compile(
    r"((actor|policy|optim|optimizer|perf|system|memory|throughput|device|gpu|charts|metrics|stats|trainer|logs)/)+"
    r"|(actor|critic|policy|generator)[/_](?=grad)",
    re.IGNORECASE,
)


def printed_meaning(key: str, own_keys: Mapping[str, str]) -> Meaning:
    """Return what a key in a log means. It may stand behind a section, as in `actor/grad_norm`."""
    known = meaning(key, own_keys)
    if known.role or not (section := _SECTIONS.match(known.name)):
        return known
    name = known.name[section.end() :]
    inner = meaning(name, {})
    if inner.role is None and section[0].lower() == "memory/":
        inner = meaning(re.sub("alloc|reserved", r"mem_\g<0>", name), {})
    may_be_host = inner.role in role.MEMORY and not re.search("(?i)gpu|cuda|vram|alloc|reserved", key)
    if inner.role in (None, role.RANK) or may_be_host:
        return known
    return inner._replace(name=known.name, phase=known.phase or inner.phase, grade=max(inner.grade, 1))


def is_loss_or_part(known: Meaning) -> bool:
    return known.role == role.LOSS or (not known.role and bool(_LOSS_PART.fullmatch(simplified(known.name))))


def simplified(key: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", key.lower()))


def scale(known: Meaning, unit: str) -> float | None:
    """What brings a number to seconds, bytes or a ratio. None if its role needs a unit that it lacks."""
    given = (unit or known.unit).lower()
    if known.role in role.MEMORY:
        return _BYTES.get(given) or _BYTES.get(f"{given}b")
    if known.role == role.STEP_TIME:
        return _SECONDS.get(given or "s")
    if known.role == role.MFU:
        return 0.01 if given == "%" else None
    if unit in MULTIPLES and known.role in (*role.RATES, role.STEP, None):
        return MULTIPLES[unit]
    # A value whose name holds its unit stays in that unit.
    return UNITS.get(unit.lower(), 1.0) if known.role is None else 1.0


_ROLE_NAMES = {*_KEYS, role.LOSS, role.NAN_STEPS, role.DONE, role.TOTAL, role.TOTAL_BATCHES}
