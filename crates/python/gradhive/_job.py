"""`gradhive.Job`: what `train` returns, and how a notebook shows it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

from . import _native
from ._export import Model, load
from ._native import Error

if TYPE_CHECKING:
    import pandas

# The steps and the values of a curve.
Curve = Mapping[int, float]
LOSSES: Sequence[str] = ("train/loss", "validation/loss")
COLOURS = ("#1f6fd6", "#d9730d")
MOST_POINTS = 600


@dataclass(frozen=True)
class Job:
    """A job that succeeded."""

    job_dir: str
    """Its folder, or the folder's s3:// or hdfs:// URL."""
    summary: Mapping[str, Any]
    """What its `summary.json` says."""

    @property
    def metrics(self) -> dict[str, float]:
        """Of the exported model, on the validation data."""
        return dict(self.summary["metrics"])

    @property
    def skew(self) -> dict[str, Any]:
        """Each feature's share of `unseen_ids` and of values `out_of_range` in that data."""
        return dict(self.summary.get("skew", {}))

    @property
    def history(self) -> "pandas.DataFrame":
        """The curves by step, in columns such as `train/loss` and `validation/auc`."""
        try:
            import pandas
        except ModuleNotFoundError:
            raise Error("a job's history is a DataFrame; run `pip install pandas`") from None
        return pandas.DataFrame(self._curves(), dtype=float).sort_index().rename_axis("step")

    def load(self) -> Model:
        """Open the exported model."""
        return load(self.job_dir)

    def _curves(self) -> dict[str, dict[int, float]]:
        curves: dict[str, dict[int, float]] = {}
        for line in json.loads(_native.job_metrics(self.job_dir)):
            if line["kind"] == "train":
                values = {f"train/{key}": line[key] for key in ("loss", "learning_rate")}
                values["train/samples_per_s"] = line["recent_samples_per_s"]
            else:
                values = {f"validation/{key}": value for key, value in line["metrics"].items()}
            for name, value in values.items():
                if value is not None:
                    curves.setdefault(name, {})[line["model_version"]] = value
        return curves

    def _repr_html_(self) -> str:
        curves, summary = self._curves(), self.summary
        losses = {name: curve for name, curve in curves.items() if name in LOSSES}
        scores = [name for name in curves if name.startswith("validation/") and name not in losses]
        # One point is no curve, and the table has its value.
        charts = [losses] + [{name: curves[name]} for name in scores if len(curves[name]) > 1]
        rows = "".join(
            f"<tr><th>{escape(name)}</th><td>{value:.4f}</td></tr>"
            for name, value in self.metrics.items()
        )
        scored = (
            f" On the validation data, at step {summary['exported_version']:,}:" if rows else ""
        )
        return (
            f"<div><p>The job in <code>{escape(self.job_dir)}</code> {escape(summary['cause'])}."
            f"{scored}</p><table>{rows}</table>"
            f"{''.join(_chart(chart) for chart in charts if chart)}</div>"
        )


def _chart(curves: Mapping[str, Curve]) -> str:
    """An SVG picture, which a saved notebook shows with no script or library."""
    (left, right), (top, bottom) = (56, 330), (26, 170)
    values = [value for curve in curves.values() for value in curve.values()]
    low, high, last = min(values), max(values), max(max(curve) for curve in curves.values())

    def place(step: int, value: float) -> str:
        height = (value - low) / (high - low) if high > low else 0.5
        return f"{left + (right - left) * step / last:.1f},{bottom - (bottom - top) * height:.1f}"

    def text(x: float, y: float, words: str, anchor: str, colour: str = "currentColor") -> str:
        return (
            f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'
        )

    parts = [
        f'<path d="M{left},{top}V{bottom}H{right}" fill="none" stroke="#888"/>',
        text(left - 4, top + 4, f"{high:.4g}", "end"),
        text(left - 4, bottom, f"{low:.4g}", "end"),
        text(left, bottom + 14, "0", "start"),
        text(right, bottom + 14, f"step {last:,}", "end"),
    ]
    for number, ((name, curve), colour) in enumerate(zip(curves.items(), COLOURS)):
        points = [place(step, curve[step]) for step in _thinned(sorted(curve))]
        x, y = points[-1].split(",")
        parts += [
            text(left + 110 * number, 14, name, "start", colour),
            f'<polyline points="{" ".join(points)}" fill="none" stroke="{colour}"/>',
            f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>',
        ]
    label = escape(" and ".join(curves))
    size = 'width="340" height="190" font-size="11"'
    return f'<svg {size} role="img" aria-label="{label} by step">{"".join(parts)}</svg>'


def _thinned(steps: Sequence[int]) -> list[int]:
    return [*steps[: -1 : len(steps) // MOST_POINTS + 1], steps[-1]]
