"""Which plots a report has, and the figures in them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stepwiser_jax.judging.scoring import POSITION
from stepwiser_jax.report.figures import metric_of
from stepwiser_jax.report.inspector import sample
from stepwiser_jax.report.plots import Plot, Series
from stepwiser_jax.report.stored import Run
from stepwiser_jax.report.text import method_name

_POINTS = 200
"""Of a curve. A longer one is averaged over runs of steps."""
_CURVES = {
    ("sft", "Fine-tuning", "loss"): ["loss"],
    ("train_judge", "Judge: reward and verdicts", "share"): [
        "reward",
        "positive_verdicts",
        "no_signal",
        "unparsable",
    ],
    ("train_judge", "Judge: entropy", "nats a token"): ["entropy"],
    ("train_judge", "Judge: loss", "loss"): ["loss"],
    ("train_judge", "Judge: validation", "balanced step accuracy, %"): ["validation_accuracy"],
    ("select", "Fine-tuning on the judge's selection", "loss"): ["loss"],
    ("train_policy", "Policy: accuracy and the judge's score", "share"): [
        "accuracy",
        "judge_score",
        "flawless",
    ],
    ("train_policy", "Policy: steps", "steps a solution"): ["steps", "positive_steps", "redundant_steps"],
}
_SUBSETS = ("gsm8k", "math", "olympiadbench", "omnimath")
_BY_FIRST_ERROR = {
    "Qwen2.5-Math-PRM-7B, 250 items a subset (Kamoi et al. 2025)": (83.7, 74.5, 66.6, 67.6),
    "Qwen2.5-Math-7B-PRM800K, likewise": (66.8, 61.9, 56.7, 47.4),
}
"""From the step scores that were published with FoVer."""
_BY_FINAL_ANSWER = {
    "StepWiser 7B, Abs-Q (Xiong et al. 2025)": (61.9, 61.0, 48.4, 43.9),
    "StepWiser 7B, Rel-Effective": (72.4, 68.3, 54.4, 52.4),
    "StepWiser 7B, Rel-Ratio": (72.6, 67.2, 52.3, 49.8),
}


def charts(runs: Sequence[Run]) -> dict[str, list[Plot]]:
    """By section."""

    def each(stage: str, series: Callable[..., Iterable[Series]], *arguments: Any) -> tuple[Series, ...]:
        """Of every run that has finished `stage`, or has started it if it is a trainer's."""
        return tuple(
            one._replace(name=f"{run.name}: {one.name}") if len(runs) > 1 else one
            for run in runs
            if stage in (run.metrics if series is _curves else run.summaries)
            for one in series(run, *arguments)
            if one.x
        )

    def benchmark(grouping: str | None, published: Mapping[str, tuple[float, ...]]) -> tuple[Series, ...]:
        ours = each("evaluate", _subsets, "f1", grouping)
        shown = [subset for subset in _SUBSETS if any(subset in series.x for series in ours)]
        return ours + tuple(
            Series(name, tuple(shown), tuple(f1[_SUBSETS.index(s)] for s in shown))
            for name, f1 in published.items()
            if shown
        )

    sections = {
        "Scores": [
            Plot(
                "F1 by subset",
                "",
                "F1",
                benchmark(None, _BY_FIRST_ERROR),
                "bars",
                "Items are grouped by whether a step is wrong, as by ProcessBench's evaluator.",
            ),
            Plot(
                "F1 by subset, grouped as in the paper",
                "",
                "F1",
                benchmark("by_final_answer", _BY_FINAL_ANSWER),
                "bars",
                "Items are grouped by whether the final answer is right.",
            ),
            Plot("Accuracy by subset", "", "accuracy, %", each("evaluate", _subsets, "accuracy"), "bars"),
            Plot("PRMScore by subset", "", "PRMScore", each("evaluate", _subsets, "prm_score"), "bars"),
            Plot(
                "Calibration",
                "predicted chance that a step is right, %",
                "steps that are right, %",
                each("evaluate", _calibration),
                "diagonal",
                "The dashes are perfect calibration. Bins of under 5 steps are left out.",
            ),
            Plot(
                "Accuracy against tokens",
                "tokens a problem: accepted, rejected and the judge's",
                "accuracy, %",
                each("search", _search),
                "log points",
            ),
        ],
        "Labels": [
            Plot(
                "Q after a chunk",
                "Q",
                "chunks, %",
                each("label", _q),
                "bars",
                "Of an even sample of the training solutions.",
            ),
            Plot(
                "Labels by position",
                "chunk",
                "positive labels, %",
                each("label", _positions),
                "bars",
                "Of the same sample, before balancing.",
            ),
        ],
        "Training": [
            Plot(title, "step", unit, each(stage, _curves, stage, names))
            for (stage, title, unit), names in _CURVES.items()
        ],
    }
    return {
        title: shown
        for title, plots in sections.items()
        if (shown := [plot for plot in plots if plot.series])
    }


def search_series(points: Iterable[Mapping[str, Any]]) -> Iterator[Series]:
    lines = defaultdict(list)
    for point in sorted(points, key=lambda point: point["size"]):
        lines[method_name(point)].append(
            (point["tokens"]["total"], point["accuracy"], tuple(point["accuracy_interval"]))
        )
    return (Series(name, *zip(*line, strict=True)) for name, line in lines.items())


def _search(run: Run) -> Iterator[Series]:
    searched = run.summaries["search"]
    unguided = searched.get("baselines", {}).items()
    named = (
        each | {"method": "majority at equal tokens"} if name == "majority" else each
        for name, each in unguided
    )
    return search_series([*searched["methods"], *named])


def _curves(run: Run, stage: str, names: list[str]) -> Iterator[Series]:
    steps = run.metrics[stage]
    if names == ["validation_accuracy"] and stage in run.summaries:
        steps = [{"step": 0, names[0]: run.summaries[stage]["validation_accuracy_before"]}, *steps]
    # GRPO's loss is near 0 whatever happens.
    for name in (name for name in names if not (name == "loss" and steps and "reward" in steps[0])):
        if points := [(step["step"], step[name]) for step in steps if step.get(name) is not None]:
            means = [
                part.mean(axis=0).tolist()
                for part in np.array_split(np.array(points, float), min(_POINTS, len(points)))
            ]
            yield Series(name, *zip(*means, strict=True))


def _subsets(run: Run, metric: str, grouping: str | None = None) -> Iterator[Series]:
    def usual(name: str) -> str:
        """The Hub's files are named as in gsm8k-00000-of-00001."""
        return next((subset for subset in _SUBSETS if name.startswith(f"{subset}-0")), name)

    if metric_of(after := run.summaries["evaluate"]) != metric:
        return
    for name, report in ("before training", after["before"]), ("trained", after):
        subsets = ((report[grouping] if grouping else report) or {}).get("subsets", {})
        scored = {usual(key): each for key, each in subsets.items() if each[metric] is not None}
        bars = [(key, each[metric], tuple(each[f"{metric}_interval"])) for key, each in scored.items()]
        yield from [Series(name, *zip(*bars, strict=True))] if bars else ()
    if "baselines" in after and not grouping:
        fixed = tuple(each["baselines"][POSITION[metric]] for each in scored.values())
        yield Series("best fixed position", tuple(scored), fixed)


def _calibration(run: Run) -> Iterator[Series]:
    bins = ((run.summaries["evaluate"]["steps"] or {}).get("calibration") or {}).get("bins", ())
    yield Series(
        "the judge",
        *(tuple(each[key] for each in bins if each["steps"] >= 5) for key in ("predicted", "right")),
    )


def _q(run: Run) -> Iterator[Series]:
    rows = sample(run.folders["label"], "solutions-train")
    pairs = [
        (q, label)
        for row in rows
        for q, label in zip(row["q"][1:], row["labels"], strict=False)
        if q is not None
    ]
    for side, name in ((True, "labelled positive"), (False, "labelled negative")) if pairs else ():
        counts = np.bincount([int(10 * q + 0.5) for q, label in pairs if label == side], minlength=11)
        yield Series(name, tuple(f"{at / 10:g}" for at in range(11)), tuple(100 * counts / len(pairs)))


def _positions(run: Run) -> Iterator[Series]:
    by_position: dict[int, list[bool]] = defaultdict(list)
    for row in sample(run.folders["label"], "solutions-train"):
        for at, label in enumerate(row["labels"]):
            by_position[at] += [] if label is None else [label]
    points = {
        at: 100 * float(np.mean(labels))
        for at, labels in sorted(by_position.items())[:16]
        if len(labels) >= 5
    }
    yield Series("positive", tuple(map(str, points)), tuple(points.values()))
