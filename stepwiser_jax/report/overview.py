"""The top of the report: headline figures, warnings, and each stage's cost."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from stepwiser_jax.judging.scoring import POSITION
from stepwiser_jax.report import findings
from stepwiser_jax.report.figures import metric_of
from stepwiser_jax.report.stored import Run
from stepwiser_jax.report.text import HEADLINES, UNCOUNTED_PROMPTS, test_sets

_METRICS = {
    "f1": ("First-error F1", "F1"),
    "accuracy": ("First-error accuracy", "First-error accuracy"),
    "prm_score": ("PRMScore", "PRMScore"),
}
_FIGURES = {
    "Step accuracy on validation labels": ("train_judge", "validation_accuracy"),
    "Labels that agree with gold steps": ("label", "agreement"),
    "Accuracy, plain sampling": ("search", "plain_accuracy"),
    "Accuracy, greedy decoding": ("search", "baselines", "greedy", "accuracy"),
    "Accuracy, majority at equal tokens": ("search", "baselines", "majority", "accuracy"),
    "Accuracy, chunk-reset": ("search", "chunk_reset_accuracy"),
    "Accuracy, selected by the judge": ("select", "by_judge", "accuracy"),
    "Accuracy, selected by outcome": ("select", "by_outcome", "accuracy"),
    "Accuracy before policy training": ("train_policy", "before", "accuracy"),
    "Accuracy after policy training": ("train_policy", "after", "accuracy"),
}
_NOTABLE = 1.0
"""Percent."""


class Figure(NamedTuple):
    value: float
    interval: list[float] | None


def headlines(runs: Sequence[Run]) -> dict[str, list[Figure | None]]:
    """Each that any run has, with a figure for every run."""

    def find(values: Mapping[str, Any], *path: str) -> Figure | None:
        key, *rest = path
        if values.get(key) is None:
            return None
        return find(values[key], *rest) if rest else Figure(values[key], values.get(f"{key}_interval"))

    figures: dict[str, list[Figure | None]] = {}
    for metric, (name, short) in _METRICS.items():
        paths = {
            name: (metric,),
            f"{short}, best fixed position": ("baselines", POSITION[metric]),
            f"{short} before training": ("before", metric),
            f"{short}, validated threshold": ("at_threshold", metric),
            f"{short}, last checkpoint": ("last", metric),
        }
        scores = [run.summaries.get("evaluate", {}) for run in runs]
        for title, path in paths.items():
            figures[title] = [find(each, *path) if metric_of(each) == metric else None for each in scores]
    figures |= {title: [find(run.summaries, *path) for run in runs] for title, path in _FIGURES.items()}
    return {title: row for title, row in figures.items() if any(row)}


def conclusions(run: Run) -> Iterator[findings.Finding]:
    return findings.findings({stage: run.folders[stage] for stage in run.summaries})


def warnings(run: Run) -> Iterator[str]:
    s, config = run.summaries, run.record["config"]
    if symptom := s.get("train_judge", {}).get("collapse"):
        yield f"Collapse: {symptom}."
    if symptom := s.get("train_policy", {}).get("gaming"):
        yield f"The policy may be gaming the judge: {symptom}."
    if annotated := s.get("annotate"):
        drawn = annotated["responses"], annotated["rollouts"]
        for status, title in ("truncated", "Truncation"), ("timed_out", "Time-outs"):
            share = (
                100 * sum(each.get(status, 0) for each in drawn) / sum(sum(each.values()) for each in drawn)
            )
            if share >= _NOTABLE:
                yield f"{title}: {share:.1f}% of annotate's samples, which count as wrong."
    for method, count in s.get("search", {}).get("truncated", {}).items():
        if 100 * count >= _NOTABLE * s["search"]["problems"]:
            yield f"Truncation: {count} of search's {s['search']['problems']} {method} solutions, which count as wrong."
    if "search" in s and "judge_prompts_counted" not in s["search"]:
        yield UNCOUNTED_PROMPTS
    if note := "annotate" in s and (run.folders["annotate"].record.get("note") or s["annotate"].get("note")):
        yield f"Stored rollouts: {note}."
    scores = s.get("evaluate", {})
    if count := scores.get("contaminated_items"):
        yield f"Contamination: {count} of the {scores['coverage']['scored']} evaluation items pose a training problem."
    for key, what in ("unparsable", "got no verdict"), ("too_long", "are too long for the judge"):
        if (scores.get(key) or 0) >= _NOTABLE:
            yield f"{scores[key]:.1f}% of the evaluation items {what}, and count as misses."
    if config["label"]["flip"] or config["label"]["gold"]:
        yield f"This is a control: the judge was trained on {'flipped' if config['label']['flip'] else 'gold'} labels."
    if config["task"]["chains"]:
        yield "The demo's warm start teaches checking. It shows that the pipeline works, not that the method wins."


def stages(run: Run) -> Iterator[tuple[str, str, str, str]]:
    """Name, time, tokens and result."""
    for stage in (
        stage
        for stage in run.record["stages"]
        if stage in run.folders or stage in run.record["config"]["stages"]
    ):
        spent, steps = run.spent(stage), len(run.metrics.get(stage, ()))
        unfinished = "not finished" + (f"; at step {steps:,}" if steps else "") if spent else "not started"
        result = _result(stage, run.summaries[stage]) if stage in run.summaries else unfinished
        yield (
            stage,
            str(timedelta(seconds=round(spent["seconds"]))) if spent else "",
            f"{spent['tokens']:,}" if spent else "",
            result + (" (reused)" if stage in run.record["borrowed"] else ""),
        )


def _result(stage: str, summary: Mapping[str, Any]) -> str:
    apart = (f". On {name}: {HEADLINES[stage](each)}" for name, each in test_sets(stage, summary))
    return HEADLINES[stage](summary) + "".join(apart)


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The settings in which the runs differ."""

    def flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
        for key, value in values.items():
            yield prefix + key, "set" if isinstance(value, dict) else json.dumps(value, ensure_ascii=False)
            yield from flat(value, f"{prefix}{key}.") if isinstance(value, dict) else ()

    settings = [dict(flat(run.record["config"])) for run in runs]
    rows = {key: [each.get(key, "not set") for each in settings] for each in settings for key in each}
    return {key: values for key, values in rows.items() if len(set(values)) > 1 and key != "run_dir"}
