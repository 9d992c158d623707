"""Finds the rank that a script names as it prints an error that it has caught."""

from __future__ import annotations

import re

# No line is looked at more closely without one of these.
HINT = re.compile(r"(?i)error|exception|fail|crash|critical|fatal")
CHAIN = re.compile(r"another exception occurred:|direct cause of the following exception:")

_RANK = r"(?i:(?:global_)?rank[ :=_-]{0,2}|gpu[ :]?(?=\d{1,7}\]))(?P<rank>\d{1,7})"
# A rank within a sentence may be a peer, a tensor's or LoRA's, so it has to be a field of its own or the subject.
_FIELD = rf"(?:^|\[|[|-] ){_RANK}(?:\]|:| [|-])"
_LEVEL = r"\b(?:ERROR|CRITICAL|FATAL)\b"
_FORMS = tuple(
    map(
        re.compile,
        (
            rf"(?=.*{_LEVEL}).*?{_FIELD}",
            rf".*?{_LEVEL} +(?=\w+=){_RANK}\b",
            rf"{_RANK} +{_LEVEL}",
            rf".*?{_FIELD} ?(?i:traceback|exception|error|failed|crashed)\b",
            rf"(?:.*?[|\]-] )??{_RANK} (?:failed(?! to)|crashed|raised)\b",
            rf".*?\b(?i:exception|error|failure|crash) (?:on|in) {_RANK}\b",
        ),
    )
)


def rank_with_error(text: str) -> int | None:
    """Return the rank whose error a line reports, as in "[rank 1] ERROR" or "Rank 1 failed:"."""
    return next((int(found["rank"]) for form in _FORMS if (found := form.match(text, 0, 200))), None)
