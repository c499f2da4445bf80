"""Follows a job for `gradhive.train`: draws its progress, and calls the user's callback.

`gradhive train --caller` sends both as lines of JSON. `crates/cli/src/caller.rs` is the other side.
"""

import json
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

from . import _programs

# It is given the step and the validation metrics, and may return True to stop the job there.
Callback: TypeAlias = Callable[[int, dict[str, float]], object]


def is_interactive() -> bool:
    """Whether a person sees the output as it comes, in a terminal or a notebook."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or sys.stderr.isatty()


class Follower(_programs.Listener):
    def __init__(self, callback: Callback | None, *, quiet: bool) -> None:
        super().__init__(quiet=quiet)
        self._callback, self._has_bar = callback, not quiet and is_interactive()
        self._bar: Any = None

    def flags(self) -> list[str]:
        if self._callback:
            return ["--caller=reviews"]
        return ["--caller=watches"] if self._has_bar else []

    def hear(self, line: str) -> str | None:
        match json.loads(line):
            case {"progress": {"done": done, "total": total, "text": text}}:
                if self._has_bar and total:
                    self._draw(done, total, text)
            case {"evaluation": {"step": step, "metrics": metrics}} if self._callback:
                return json.dumps(_is_true(self._callback(step, metrics)))
            case _:
                return super().hear(line)
        return None

    def show(self, line: str) -> None:
        if self._bar is None:
            super().show(line)
        else:
            self._bar.write(line, file=sys.stderr, end="")

    def close(self, *, has_finished: bool) -> None:
        if self._bar is not None:
            # The last steps came after the last report.
            self._bar.n = self._bar.total if has_finished else self._bar.n
            self._bar.set_description_str("finished" if has_finished else "stopped")
            self._bar.close()

    def _draw(self, done: int, total: int, text: str) -> None:
        if self._bar is None:
            with warnings.catch_warnings():
                # In a notebook without ipywidgets, it says that it will draw the bar as text.
                warnings.simplefilter("ignore")
                from tqdm.auto import tqdm
            self._bar = tqdm(total=total, bar_format="{percentage:3.0f}%|{bar}| {desc}")
        self._bar.n, self._bar.total = done, total
        self._bar.set_description_str(text)


def _is_true(answer: object) -> bool:
    """Only True stops a job. A callback may well happen to return a plot or a list."""
    import numpy

    return isinstance(answer, bool | numpy.bool_) and bool(answer)
