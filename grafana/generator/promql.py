"""Puts PromQL together so that the generated files stay readable."""

from __future__ import annotations

import re
import textwrap

RUN = "run, run_id"
# A rank that moved exists on two nodes for a while.
RANK = "instance, run, run_id, rank"

RUNNING = 'training_rank_state{state="running"} == 1'

_WIDTH = 100


def duration(seconds: int) -> str:
    return f"{seconds // 60}m" if seconds and seconds % 60 == 0 else f"{seconds}s"


def ago(selector: str, seconds: int) -> str:
    return f"{selector} offset {duration(seconds)}" if seconds else selector


def over(function: str, selector: str, window: int, offset: int = 0) -> str:
    return f"{function}({ago(f'{selector}[{duration(window)}]', offset)})"


def call(function: str, *arguments: object) -> str:
    inside = ", ".join(map(str, arguments))
    if "\n" not in inside and len(function + inside) < _WIDTH:
        return f"{function}({inside})"
    lines = ",\n".join(map(str, arguments))
    return f"{function}(\n{textwrap.indent(lines, '  ')}\n)"


def join(operator: str, *operands: object) -> str:
    """The operands with `operator` between them, in brackets wherever precedence could matter."""
    parts = [call("", operand) if _has_operator(str(operand)) else str(operand) for operand in operands]
    line = f" {operator} ".join(parts)
    return line if "\n" not in line and len(line) < _WIDTH else f"\n{operator} ".join(parts)


def while_running(expression: str) -> str:
    return join(f"and on ({RANK})", expression, RUNNING)


def per_run(aggregate: str, expression: str, *labels: str) -> str:
    return call(f"{aggregate} by ({', '.join((RUN, *labels))}) ", expression)


def highest(expression: str) -> str:
    """One series for each run, with all its labels. Among equals it is the same one each time."""
    return call(f"topk by ({RUN}) ", 1, expression)


def lowest(expression: str) -> str:
    return call(f"bottomk by ({RUN}) ", 1, expression)


def any_one(expression: str) -> str:
    """Where ranks tend to be alike. Choosing by value would change the rank, and restart the hold, each time."""
    return join("and", expression, highest(join("*", 0, expression)))


def with_label(expression: str, name: str, text: str) -> str:
    return call("label_replace", expression, f'"{name}", "{text}", "", ""')


def seconds_per_step(matchers: str, window: int = 300, step_rate: str = "> 0") -> str:
    """In the sections that match, on the ranks whose steps per second meet `step_rate`."""
    seconds = over("rate", f"training_section_time_seconds_total{{{matchers}}}", window)
    steps = over("rate", 'training_steps_total{phase="train"}', window)
    return join(f"/ on ({RANK}) group_left ()", call("sum without (section) ", seconds), f"{steps} {step_rate}")


def not_finite(expression: str) -> str:
    return f"{expression} * 0 != 0"


def host_memory_used(offset: int = 0) -> str:
    """The working set without its file cache, which the kernel drops before it kills anything."""
    usage = ago("training_host_memory_usage_bytes", offset)
    return join("or", join("-", usage, ago("training_host_memory_active_cache_bytes", offset)), usage)


def _has_operator(expression: str) -> bool:
    outside, removed = re.sub(r'"[^"]*"', "", expression), 1
    while removed:
        outside, removed = re.subn(r"\([^()]*\)|\{[^{}]*\}", "", outside)
    return bool(re.search(r"[-+*/<>=]|\s(and|or|unless)\s", outside))
