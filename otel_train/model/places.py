"""Places in a Python program, and which line of a stack to show to its author."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType, TracebackType
from typing import NamedTuple

from otel_train.model.text import as_label

MAX_FRAMES = 100

_INSTALLED = r"(site|dist)-packages/"
_NOBODYS_SCRIPT = (
    r"^<(frozen|string|eval_with_key)|/lib(64)?/python3[^/]*/(?!(site|dist)-packages/)"
    r"|/otel_train/(recording|integrations|launcher|model|probes|store)/"
    rf"|{_INSTALLED}(torch|numpy|tqdm|safetensors)/"
)
# A console script in bin/ only calls the package's main function.
_PACKAGED = rf"{_INSTALLED}|/bin/[^/.]+$"
_OUR_WRAPPER = "/wrapper_like_importlib_bootstrap.py"
# faulthandler prints no comma after the line's number.
_PRINTED_FRAME = r'(?m)^[ |]*File "(.{1,500})", line (\d{1,9}),? in (.{1,200})$'


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


def own_frame(stack: Sequence[Frame]) -> Frame | None:
    """Return the innermost frame of the user's own code. `stack` has its innermost frame first.

    A job that is wholly an installed package, such as LLaMA-Factory, gets its innermost frame outside torch.
    """
    return next(iter(own_frames(stack)), None)


def own_frames(stack: Sequence[Frame]) -> list[Frame]:
    """Return all the frames of which `own_frame` is the first."""
    own = [frame for frame in stack if is_own_file(frame.file)]
    return own or [frame for frame in stack if not re.search(_NOBODYS_SCRIPT, frame.file)]


def is_own_file(file: str) -> bool:
    return not re.search(f"{_NOBODYS_SCRIPT}|{_PACKAGED}", file)


def place_of(stack: Sequence[Frame]) -> str | None:
    """Return the user's innermost line, as `train.py:88 in main`."""
    frame = own_frame(stack)
    return frame and str(frame._replace(file=frame.file.rpartition("/")[2]))


def first_outside_frame() -> FrameType | None:
    """Return the innermost frame of this thread that is not otel_train's own."""
    frame: FrameType | None = sys._getframe()
    # Our wrappers have the name of what they wrap, but keep our globals.
    while frame and str(frame.f_globals.get("__name__")).startswith("otel_train."):
        frame = frame.f_back
    return frame


def stack_from(frame: FrameType | None) -> tuple[Frame, ...]:
    """Return the stack of which this is the innermost frame."""

    def walk(frame: FrameType | None) -> Iterator[Frame]:
        while frame:
            yield Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
            frame = frame.f_back

    return tidy_stack(walk(frame))


def stack_of_traceback(trace: TracebackType | None) -> tuple[Frame, ...]:
    """Return the frames from where an exception was raised to where it was caught."""
    frames = []
    while trace:
        frames.append(Frame(trace.tb_frame.f_code.co_filename, trace.tb_lineno or 0, trace.tb_frame.f_code.co_name))
        trace = trace.tb_next
    return tidy_stack(reversed(frames))


def printed_frames(text: str) -> list[Frame]:
    """Return the frames that a traceback or faulthandler has printed, in the text's order."""
    return [Frame(file, int(line), function) for file, line, function in re.findall(_PRINTED_FRAME, text)]


def tidy_stack(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    """Return the innermost frames without our wrappers, as text that can be stored. JSON's lists will do."""
    kept = itertools.islice((frame for frame in frames if not frame[0].endswith(_OUR_WRAPPER)), MAX_FRAMES)
    return tuple(Frame(as_label(file), line, as_label(function)) for file, line, function in kept)
