"""What `evaluate` and `compare` print."""

from collections.abc import Iterator, Mapping
from typing import Any

from stepwiser_jax.report.text import figure, printable

_POSITIONS = 10


def describe_scores(report: Mapping[str, Any]) -> str:
    paper = report["by_final_answer"] or {"f1": None, "subsets": {}}
    row = "{:<16}{:>6}{:>9}{:>9}  {:<24}{}".format
    lines = [row("subset", "items", "error", "correct", "F1 (95% interval)", "F1 by final answer")]
    for name, subset in report["subsets"].items():
        accuracies = (figure(subset, key) for key in ("error_accuracy", "correct_accuracy"))
        by_answer = figure(paper["subsets"].get(name, {"f1": None}), "f1")
        lines.append(row(printable(name), subset["count"], *accuracies, figure(subset, "f1"), by_answer))
    coverage = report["coverage"]
    return "\n".join(
        [
            *lines,
            row("mean", coverage["scored"], "", "", figure(report, "f1"), figure(paper, "f1")),
            "",
            f"Scored {coverage['scored']} of {coverage['items']} items. Unparsable: {figure(report, 'unparsable')}%. "
            f"Too long: {figure(report, 'too_long')}%. A coin flip's F1: {figure(report, 'f1_coin_flip')}.",
            *(
                f"{printable(name)} {subset['note']}."
                for name, subset in report["subsets"].items()
                if "note" in subset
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
            *(_steps(report["steps"]) if report["steps"] else ()),
        ]
    )


def _contamination(report: Mapping[str, Any]) -> Iterator[str]:
    if (count := report["contaminated_items"]) is not None:
        rest = f" F1 on the others: {figure(report['uncontaminated'], 'f1')}." if count else ""
        yield f"{count} items pose a training problem.{rest}"


def _steps(steps: Mapping[str, Any]) -> Iterator[str]:
    yield ""
    yield f"Up to the first error, {steps['scored']} of {steps['labelled']} steps have a prediction."
    yield f"Balanced accuracy: {figure(steps, 'balanced_accuracy')}."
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
    return "\n".join(
        [*lines, "", f"On the {report['items']} items that both predict; {report['unpaired']} others."]
    )
