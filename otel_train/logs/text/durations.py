"""Turns durations such as `55m 21s` into one number of seconds."""

from __future__ import annotations

import re

_AMOUNT = r"(\d{1,6}(?:\.\d{1,9})?) ?"
_END = r"(?![a-zA-Z/=])[,:]? ?"
_DURATION = re.compile(
    rf"(?<![\w.:/-])(?=\d)(?:{_AMOUNT}d(?:ays?)?{_END})?(?:{_AMOUNT}h(?:rs?|ours?)?{_END})?"
    rf"(?:{_AMOUNT}m(?:ins?|inutes?)?{_END})?(?:{_AMOUNT}s(?:ecs?|econds?)?(?![\w/=])|(\d\d?):(\d\d):(\d\d))?"
)
_SECONDS = (86400, 3600, 60, 1, 3600, 60, 1)
# This is searched for in a shape's key, where a NUL stands for each number.
HINT = re.compile(r"\0 ?(?:d|days?|h|hrs?|hours?|m|mins?|minutes?)(?![a-zA-Z])")


def in_seconds(text: str) -> str:
    return _DURATION.sub(_replacement, text)


def _replacement(duration: re.Match[str]) -> str:
    amounts, printed = duration.groups(), duration[0].rstrip(",: ")
    # Alone, 5m may be millions and 3d may be dimensions.
    if not any(amounts[:3]) or (sum(map(bool, amounts)) == 1 and printed.endswith(("m", "d"))):
        return duration[0]
    seconds = sum(float(amount) * factor for amount, factor in zip(amounts, _SECONDS, strict=True) if amount)
    return f"{seconds:f}s{duration[0][len(printed) :]}"
