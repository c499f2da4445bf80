"""Words an exception for the user's terminal."""

import traceback
from pathlib import Path
from types import TracebackType

from ._native import Error

# The master cuts a message at 2,000 characters, and adds where it happened.
_MOST_CHARS, _MOST_MESSAGE_CHARS = 1800, 900
# The file names that pickled code has, by the version of cloudpickle, and the one to show.
_PICKLED, _CELL = ("<notebook>", "<dynamic-code>"), "<a notebook's cell>"
_MACHINERY = (
    str(Path(__file__).parent / "_"),
    "/importlib",
    "<frozen",
    "/torch/nn/modules/module.py",
)


def describe(error: BaseException, trace: TracebackType | None) -> str:
    """Its message and traceback, without the frames of gradhive itself."""
    every = traceback.extract_tb(trace)
    for shown, (frame, _) in zip(every, traceback.walk_tb(trace)):
        if shown.filename in _PICKLED:
            shown.filename, shown.name = _CELL, getattr(frame.f_code, "co_qualname", shown.name)
    own = [frame for frame in every if not any(part in frame.filename for part in _MACHINERY)]
    if isinstance(error, Error) and not own:
        return str(error)
    message = "".join(traceback.format_exception_only(type(error), error)).rstrip()
    if isinstance(error, ModuleNotFoundError):
        message += "; install it in the workers' Python"
        if any(frame.filename == _CELL for frame in own):
            message += ", or if it is your own, import it at the top of a cell"
    if cause := error.__cause__:
        message += f"\ncaused by {type(cause).__name__}: {cause}"
    if len(message) > _MOST_MESSAGE_CHARS:
        message = f"{message[:_MOST_MESSAGE_CHARS]}…"
    frames = traceback.format_list(own or ([] if isinstance(error, SyntaxError) else every))
    # The plugin's own frames come first, and the cause last.
    while len(frames) > 2 and sum(map(len, frames)) + len(message) > _MOST_CHARS:
        middle = len(frames) // 2
        frames[middle : middle + 1] = []
        frames[middle - 1] = frames[middle - 1].removesuffix("  …\n") + "  …\n"
    head = "the plugin raised an exception\nTraceback (most recent call last):\n"
    return "".join([head, *frames, message])
