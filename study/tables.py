"""The study's figures as Markdown. An interval is Student's, 95%, over the seeds."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from rows import ROWS
from scipy import stats

Results = dict[str, list[dict[str, Any]]]
"""By job, each seed's figures."""


def interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and half the interval's width."""
    if len(values) < 2:
        return values[0], math.inf
    return fmean(values), stats.t.ppf(0.975, len(values) - 1) * stdev(values) / math.sqrt(len(values))


def finding(differences: Sequence[float], paper: Sequence[float | None]) -> str:
    """The paper's finding is the sign of its difference, at the larger size that it gives."""
    if not (published := [each for each in paper if each is not None]):
        return ""
    mean, half = interval(differences)
    if abs(mean) <= half:
        return "not settled"
    return "held" if mean * published[-1] > 0 else "reversed"


def describe(results: Results) -> str:
    def f1(name: str, subset: str = "test") -> list[float]:
        return [seed["evaluate"]["subsets"][subset]["f1"] for seed in results[name]]

    rows = []
    for name, row in ROWS.items():
        gaps = [ours - theirs for ours, theirs in zip(f1(name), f1(row.against or name), strict=True)]
        against = f"{_spread(gaps, '+')} on {list(ROWS).index(row.against) + 1}" if row.against else ""
        paper = (
            "; ".join("-" if each is None else f"{each:+}" for each in row.paper) if any(row.paper) else ""
        )
        figures = _spread(f1(name)), _each(f1(name)), _spread(f1(name, "longer")), against, paper
        rows.append([len(rows) + 1, row.title, *figures, finding(gaps, row.paper)])
    probes, swaps = results["probes"], results["swaps"]
    others = {
        **{
            f"The warm start's remark alone, F1 on `{subset}`": [
                p["remark"]["subsets"][subset]["f1"] for p in probes
            ]
            for subset in ("test", "longer")
        },
        "The warm start's verdict, F1": [
            r["evaluate"]["before"]["subsets"]["test"]["f1"] for r in results["ratio"]
        ],
        "The policy's pass rate": [seed["annotate"]["pass_rate"] for seed in results["start"]],
        **{
            f"Label agreement, {ROWS[name].title.split(', ')[1]}": [
                r["label"]["agreement"] for r in results[name]
            ]
            for name in ("ratio", "effective", "abs")
        },
        **{
            f"Verdict follows, {when}: {case}": [seed[when][case] for seed in probes]
            for when in ("before GRPO", "after GRPO")
            for case in probes[0][when]
        },
        **{
            f"3 classes: recall of {name}": [p["recalls"][name] for p in probes]
            for name in probes[0]["recalls"]
        },
        "Second task: F1 before GRPO": [seed["evaluate"]["f1_before"] for seed in swaps],
        "Second task: F1 after": [seed["evaluate"]["f1"] for seed in swaps],
    }
    header = ["", "Judge", "F1", "By seed", "F1, longer", "Difference", "Paper: 1.5B; 7B", "Here"]
    return "\n\n".join(
        [
            _table(header, rows),
            _table(["", "By seed"], ([name, _each(values)] for name, values in others.items())),
        ]
    )


def _spread(values: Sequence[float], sign: str = "") -> str:
    mean, half = interval(values)
    return f"{mean:{sign}.1f} ± {half:.1f}"


def _each(values: Iterable[float | None]) -> str:
    return ", ".join("-" if value is None else f"{value:.1f}" for value in values)


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in (header, ["---"] * len(header), *rows))
