"""Draws a plot as SVG."""

import functools
import io
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "stepwiser",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
}


class Series(NamedTuple):
    name: str
    x: tuple[float, ...] | tuple[str, ...]
    y: tuple[float, ...]
    intervals: tuple[tuple[float, float], ...] = ()

    @property
    def errors(self) -> np.ndarray | None:
        return np.abs(np.transpose(self.intervals) - self.y) if self.intervals else None


class Plot(NamedTuple):
    title: str
    x: str
    y: str
    series: tuple[Series, ...]
    kind: Literal["lines", "log points", "diagonal", "bars"] = "lines"
    note: str = ""


@functools.lru_cache(64)  # A run's report is refreshed after each stage, with most of its plots unchanged.
def svg(plot: Plot) -> str:
    legend = len(plot.series) > 1
    with matplotlib.rc_context(_STYLE):
        height = 3 + legend * (0.1 + 0.2 * len(plot.series))
        figure = Figure((4.8, height))
        axes = figure.add_axes((0.15, 1 - 2.5 / height, 0.82, 2.4 / height), xlabel=plot.x, ylabel=plot.y)
        categories = (
            list(dict.fromkeys(x for series in plot.series for x in series.x)) if plot.kind == "bars" else []
        )
        drawn: list[Any] = []
        for at, series in enumerate(plot.series):
            if plot.kind == "bars":
                width = 0.8 / len(plot.series)
                places = [categories.index(x) + width * (at + 0.5) - 0.4 for x in series.x]
                drawn.append(
                    axes.bar(places, series.y, width, yerr=series.errors, error_kw={"elinewidth": 0.8})
                )
            else:
                marker = "osD^v"[at // 10 % 5] if plot.kind != "lines" or len(series.x) < 12 else ""
                drawn.append(
                    axes.errorbar(
                        series.x, series.y, series.errors, marker=marker, markersize=4, elinewidth=0.6
                    )
                )
        if plot.kind == "bars":
            labels = [str(each)[:16] for each in categories]
            crowded = len(labels) * max(map(len, labels)) > 56
            axes.set_xticks(range(len(labels)), labels)
            if crowded:
                axes.set_xticklabels(labels, rotation=25, ha="right", rotation_mode="anchor", fontsize=7)
            axes.set_xlim(
                -0.5 - 0.5 * (len(categories) == 1), len(categories) - 0.5 + 0.5 * (len(categories) == 1)
            )
            axes.xaxis.grid(False)
        if plot.kind == "diagonal":
            axes.plot((0, 100), (0, 100), "--", color="grey", linewidth=0.8)
        if plot.kind == "log points":
            axes.set_xscale("log")
            axes.xaxis.set(
                major_locator=LogLocator(subs=(1, 2, 5)),
                major_formatter=ScalarFormatter(),
                minor_formatter=NullFormatter(),
            )
        if legend:
            names = [series.name[:70] for series in plot.series]
            figure.legend(drawn, names, loc="lower left", frameon=False, fontsize=9, labelspacing=0.4)
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return text.getvalue()
