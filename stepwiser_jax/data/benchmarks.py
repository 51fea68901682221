"""Tells the rows of ProcessBench, PRMBench and BIG-Bench Mistake apart, and reads each one's labels."""

import math
from typing import Any, Literal, NamedTuple

from stepwiser_jax.data.records import Record, Renames

Metric = Literal["f1", "prm_score", "accuracy"]
"""The one that ProcessBench, PRMBench and BIG-Bench Mistake each publish."""


class Labels(NamedTuple):
    wrong: tuple[int, ...]
    """The steps that are known to be wrong, in order. Only PRMBench names more than the first."""
    final_answer_correct: bool | None


def metric_of(row: Record) -> Metric:
    if "label" in row.fields:
        return "f1"
    if {"modified_process", "error_steps"} <= row.fields.keys():
        return "prm_score"
    return "accuracy" if "mistake_index" in row.fields else "f1"


def with_usual_names(row: Record, renames: Renames) -> Record:
    """PRMBench's `question` is not the one that its steps answer. BIG-Bench Mistake's `answer` is the model's."""
    fields: dict[str, Any] = {}
    if metric_of(row) == "prm_score":
        kind = row.text("classification").strip()
        fields = {"problem": row.pick("modified_question"), "steps": row.fields["modified_process"]}
        fields |= {"subset": kind} | ({"id": f"{kind}_{row.id('', ('idx',))}"} if "idx" in row.fields else {})
    elif metric_of(row) == "accuracy" and "target" in row.fields:
        fields = {"answer": row.fields["target"], "model_answer": row.fields.get("answer")}
    return Record(row.fields | {name: fields[name] for name in fields.keys() - renames.keys()}, row.place)


def read_labels(row: Record, steps: int) -> Labels:
    """Of a row with the usual names."""
    if metric_of(row) == "prm_score":
        listed = row.value("error_steps")
        if not isinstance(listed, list) or not all(_is_whole(each) and each >= 1 for each in listed):
            raise row.error(f"error_steps must be a list of step numbers from 1, not {listed!r:.40}")
        # Some published rows name a step past the last, which the official code ignores.
        return Labels(tuple(sorted({int(each) - 1 for each in listed if each <= steps})), None)
    if metric_of(row) == "accuracy":
        name, none, index = "mistake_index", "null", row.value("mistake_index")
        index = -1 if index is None or (isinstance(index, float) and math.isnan(index)) else index
        said, target = (str(row.fields.get(each)).strip() for each in ("model_answer", "target"))
        correct = said == target if "target" in row.fields else None
    else:
        name, none, index = "label", "-1", row.value("label")
        if (correct := row.value("final_answer_correct")) not in (None, True, False):
            raise row.error(f"final_answer_correct must be true or false, not {correct!r:.40}")
    if not _is_whole(index) or not -1 <= index < steps:
        raise row.error(f"{name} must be {none} or the index of one of the {steps} steps, not {index!r:.40}")
    return Labels((int(index),) if index >= 0 else (), None if correct is None else bool(correct))


def _is_whole(value: Any) -> bool:
    return type(value) in (int, float) and value % 1 == 0
