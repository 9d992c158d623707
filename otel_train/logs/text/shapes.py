"""Splits a line into its numbers and its shape, the text around them. A log has many lines but few shapes."""

from __future__ import annotations

import math
import re

from otel_train.logs.formats.format import FIRST_PLACE, MAX_NUMBERS, pattern

# It begins with a plain digit, which lets the engine skip quickly to the next one. Top-5 and F1 are names.
_NUMBER = re.compile(
    r"(\d(?<![\w.@]\d)(?<![a-zA-Z]-\d)(?:(?<!0)\d{0,2}(?:,\d{3})+(?!\d)|\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?)", re.ASCII
)
_PLACE = pattern("#")
# PaddleOCR pads its numbers with x.
_NOT_FINITE = re.compile(
    r"(?<![\w./])(?:(nan)q?|inf(?:inity)?)x{0,9}(?![\w/]| iterations| or | values| found| detected)", re.IGNORECASE
)
_NOT_FINITE_ON_WINDOWS = pattern(r"#\.\x23(?:(INF)|[QS]NAN|IND)\d{0,9}")
# NaN and Inf are spelled in the shape, and have the last two places in every list of numbers.
_NAN, _INF = chr(FIRST_PLACE + MAX_NUMBERS), chr(FIRST_PLACE + MAX_NUMBERS + 1)

_REPLACEMENTS = {
    # Tensors of TensorFlow, MindSpore and Paddle, which put the value last.
    r"<?(?:tf\.)?Tensor[(:] ?shape=[^()]{0,80}?(?:\(\)[^()]{0,60}?|\([^()]{0,20}\)[^()]{0,60}?)?"
    r"(?:value= ?|numpy=|, {1,9}(?=\[? ?-?#\]?\)))\[? ?(-?#)\]?[)>]": r"\1",
    r"\b(?:\w{1,9}\.)?(?:[Tt]ensor|\w{0,9}[Aa]rray|b?float\d{0,3}|int\d{0,2})\(\[{0,3}(-?#)\.?\]{0,3}"
    r"(?:,[^()]{0,120}(?:\([^()]{0,40}\)[^()]{0,80})?)?\)": r"\1",
    # Prose in a printed dictionary, such as a prompt, can hold any key.
    r"""(?<=['"]): ?(['"])(?=[^'"]{0,200}[A-Za-z]{2}:? )(?:(?!\1).){0,2000}(?:\1|$)""": ": ''",
    # Loggers' names for the place in the code, which can hold words such as "valid".
    r"(?<![\w./-])[\w./-]{1,200}(?:\.(?:py|cc|cpp)[:(](?:line:)?#\)?(?::\w{1,80})?|:[\w<>]{1,80}:#(?= - ))": "|",
    r"\(\w{1,80}:#\)|\b(?:INFO|DEBUG|WARNING):[\w.]{1,80}:|\b(?:LOG\()?(?:INFO|DEBUG)\b\)?": "|",
    r"(?<![\w:])#:#(?::#)?(?![\w/])| \[repeated #x across cluster\].*": "|",
}


def split(text: str) -> tuple[str, list[str]]:
    """A key for the line's shape, and its numbers as printed."""
    parts = _NUMBER.split(text)
    return "\0".join(parts[::2]), parts[1::2]


def as_floats(printed: list[str]) -> list[float]:
    try:
        numbers = list(map(float, printed))
    except ValueError:
        numbers = [float(number.replace(",", "")) for number in printed]
    numbers += (math.nan, math.inf)
    return numbers


def shape_of(key: str) -> str:
    """The text with one character for each number, without wrappers such as tensor(...) and loggers' noise."""
    *chunks, last = _PLACE.sub("?", key).split("\0", MAX_NUMBERS)
    shape = "".join(chunk + chr(FIRST_PLACE + place) for place, chunk in enumerate(chunks)) + last.partition("\0")[0]
    shape = _NOT_FINITE.sub(lambda word: _NAN if word[1] else _INF, shape)
    shape = _NOT_FINITE_ON_WINDOWS.sub(lambda word: _INF if word[1] else _NAN, shape)
    for noise, replacement in _REPLACEMENTS.items():
        shape = pattern(noise).sub(replacement, shape)
    return shape


def place_of(character: str) -> int:
    place = ord(character) - FIRST_PLACE
    return place if place < MAX_NUMBERS else place - MAX_NUMBERS - 2
