"""What `evaluate` and `compare` print."""

from collections.abc import Iterator, Mapping
from typing import Any

from stepwiser_jax.report.figures import METRICS, figure, position, printable
from stepwiser_jax.report.findings import of_scores

_POSITIONS = 10


def describe_scores(report: Mapping[str, Any]) -> str:
    coverage, metric = report["coverage"], report["metric"]
    flip = f" A coin flip's F1: {figure(report, 'f1_coin_flip')}." if metric == "f1" else ""
    return "\n".join(
        [
            *_subsets(report),
            "",
            *(finding.text for finding in of_scores(report)),
            *(f"{name.capitalize()}: {value:.2f}." for name, value in report.get("categories", {}).items()),
            *([f"A step under {at} counts as wrong."] if (at := report["threshold"]) is not None else []),
            f"Scored {coverage['scored']} of {coverage['items']} items. Unparsable: {figure(report, 'unparsable')}%. "
            f"Too long: {figure(report, 'too_long')}%.{flip}",
            *(
                f"{printable(name)} {subset['note']}."
                for name, subset in report["subsets"].items()
                if "note" in subset and metric == "f1"
            ),
            *(
                [f"{count} predictions have ids that the data lacks."]
                if (count := coverage["unknown_ids"])
                else []
            ),
            *(
                [f"The judge wrote no verdict at {share:.2f}% of the steps, and was asked for one."]
                if (share := report.get("forced_verdicts"))
                else []
            ),
            *_contamination(report),
            *(_steps(report) if report["steps"] else ()),
        ]
    )


def _subsets(report: Mapping[str, Any]) -> Iterator[str]:
    """F1 also gets the two hit rates behind it, and the paper's grouping."""
    metric, paper = report["metric"], report["by_final_answer"] or {"f1": None, "subsets": {}}
    total = {**report, "count": report["coverage"]["scored"]}
    parts = [
        (name, each, paper["subsets"].get(name, {"f1": None})) for name, each in report["subsets"].items()
    ]
    parts.append(("mean" if metric == "f1" else "all", total, paper))
    width = max(16, *(len(name) + 1 for name, *_ in parts))
    row = (
        "{0:<{width}}{1:>6}"
        + "{2:>9}{3:>9}" * (metric == "f1")
        + "  {4:<26}{5:>8}"
        + "  {6}" * (metric == "f1")
    )
    title = {"f1": "F1", "accuracy": "accuracy", "prm_score": "PRMScore"}[metric] + " (95% interval)"
    yield row.format(
        "subset", "items", "error", "correct", title, "position", "F1 by final answer", width=width
    )
    for name, part, by_answer in parts:
        rates = (figure(part, key) if key in part else "" for key in ("error_accuracy", "correct_accuracy"))
        figures = figure(part, metric), position(part, metric), figure(by_answer, "f1")
        yield row.format(printable(name), part["count"], *rates, *figures, width=width)


def _contamination(report: Mapping[str, Any]) -> Iterator[str]:
    if (count := report["contaminated_items"]) is not None:
        metric = report["metric"]
        rest = (
            f" On the others, {METRICS[metric]} is {figure(report['uncontaminated'], metric)}."
            if count
            else ""
        )
        yield f"{count} items pose a training problem.{rest}"


def _steps(report: Mapping[str, Any]) -> Iterator[str]:
    steps = report["steps"]
    reached = f"{steps['scored']} of {steps['labelled']} steps have a prediction"
    yield ""
    if report["metric"] == "prm_score":
        yield f"{reached}. In PRMScore, one with no verdict is a miss."
    else:
        yield f"Up to the first error, {reached}."
    yield f"Balanced accuracy: {figure(steps, 'balanced_accuracy')}. Step AUC: {figure(report, 'step_auc')}."
    if calibration := steps["calibration"]:
        yield f"Calibration error: {calibration['error']:.2f}%. Brier score: {calibration['brier']:.3f}."
    row = "{:<10}{:>8}{:>10}{:>8}{:>10}".format
    yield row("position", "right", "accuracy", "wrong", "accuracy")
    for at in steps["by_position"][:_POSITIONS]:
        right, wrong = (figure(at, f"{side}_accuracy") for side in ("right", "wrong"))
        yield row(at["position"], at["right"], right, at["wrong"], wrong)
    if len(steps["by_position"]) > _POSITIONS:
        yield "--json has the later positions."


def describe_comparison(report: Mapping[str, Any]) -> str:
    row, sides = "{:<16}{:>8}{:>8}  {}".format, (report["first"], report["second"], report)
    parts = {printable(name): [side["subsets"][name] for side in sides] for name in report["subsets"]}
    lines = [row("subset", "first", "second", "difference in F1 (95% paired interval)")]
    for name, (*both, gap) in [*parts.items(), ("mean", list(sides))]:
        lines.append(
            row(name, *(figure({"f1": side["f1"]}, "f1") for side in both), figure(gap, "difference"))
        )
    lines.append("")
    for metric in (each for each in ("accuracy", "prm_score") if each in report["first"]):
        first, second = (f"{report[side][metric]:.2f}" for side in ("first", "second"))
        difference = figure(report, f"{metric}_difference")
        lines.append(f"In {METRICS[metric]}, {first} against {second}: a difference of {difference}.")
    fixed = (
        f"{position(report, metric)} in {name}"
        for metric, name in METRICS.items()
        if metric in report["first"]
    )
    lines.append(f"The best fixed position gets {', '.join(fixed)}.")
    return "\n".join(
        [*lines, f"On the {report['items']} items that both predict; {report['unpaired']} others."]
    )
