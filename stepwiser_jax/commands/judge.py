"""The commands that judge solutions, and score or compare judges."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from stepwiser_jax.data.predictions import (
    Truth,
    from_judgments,
    read_predictions,
    read_truths,
    save_predictions,
)
from stepwiser_jax.data.records import Renames
from stepwiser_jax.data.seen import problems_seen
from stepwiser_jax.data.solutions import Solution, read_items, read_solutions
from stepwiser_jax.judging.judge import judge_in_shards, scores_of
from stepwiser_jax.judging.loading import find_judge, load_judge
from stepwiser_jax.judging.scoring import compare_predictions, score
from stepwiser_jax.report.text import describe_comparison, describe_scores
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.process import tune_process
from stepwiser_jax.runtime.progress import log, progress
from stepwiser_jax.stages.evaluate import PREDICTIONS
from stepwiser_jax.store.files import Row, write_text
from stepwiser_jax.store.runs import borrow, is_run


def judge(judge: str, file: str, paths: bool, fields: list[tuple[str, str]], **asking: Any) -> None:
    for row in judge_rows(judge, list(read_solutions(file, dict(fields))), stop_at_error=False, **asking):
        if paths:
            row["path"] = scores_of(row) if row["status"] in ("ok", "unparsable") else None
        print(json.dumps(row, default=str), flush=True)


def evaluate(
    data: str,
    judge: str | None,
    predictions: str | None,
    save: str | None,
    trained_on: list[str],
    as_json: bool,
    fields: list[tuple[str, str]],
    **asking: Any,
) -> None:
    item_fields, prediction_fields = _split(fields)
    items = read_items(data, item_fields)
    if predictions is not None:
        if (
            save
            or asking["votes"] > 1
            or any(asking[key] for key in ("template", "force_verdict", "max_tokens"))
        ):
            raise UserError("--save, --votes, --template, --force-verdict and --max-tokens need --judge")
        seen, said = problems_seen(items, trained_on), read_predictions(predictions, items, prediction_fields)
    else:
        seen = problems_seen(items, [*trained_on, *([judge] if judge and is_run(judge) else [])])
        if save:
            _reserve(epath.Path(save).expanduser())
        rows = list(judge_rows(judge or "", items, stop_at_error=True, **asking))
        if save:
            save_predictions(epath.Path(save).expanduser(), items, rows)
        said = from_judgments(rows)
    report = score(items, said, seen)
    print(json.dumps(report) if as_json else describe_scores(report))


def compare(first: str, second: str, data: str | None, as_json: bool, fields: list[tuple[str, str]]) -> None:
    item_fields, prediction_fields = _split(fields)
    files = [(_saved_by(each), {}) if is_run(each) else (each, prediction_fields) for each in (first, second)]
    items = read_items(data, item_fields) if data else []
    truths = {item.id: Truth(item.subset, item.label) for item in items}
    if not data:
        truths, others = (read_truths(*file) for file in files)
        if odd := [key for key, truth in truths.items() if others.get(key, truth) != truth]:
            raise UserError(f"the two were scored on different data: they differ on the item {odd[0]!r}")
    report = compare_predictions(truths, *(read_predictions(file, items, renames) for file, renames in files))
    print(json.dumps(report) if as_json else describe_comparison(report))


def _split(fields: list[tuple[str, str]]) -> tuple[Renames, Renames]:
    """The renames of the benchmark, and those of the predictions. Both have an id."""
    predicted = ("first_error", "step_scores")
    return (
        {ours: theirs for ours, theirs in fields if ours not in predicted},
        {ours: theirs for ours, theirs in fields if ours in ("id", *predicted)},
    )


def _saved_by(run_dir: str) -> str:
    log.info(f"{run_dir}: {(evaluated := borrow(run_dir, 'evaluate')).path}")
    return str(evaluated.path / PREDICTIONS)


def _reserve(path: epath.Path) -> None:
    """Finds out now, and not after hours of judging, that the file can't be written."""
    if path.exists():
        raise UserError(f"{path} exists; delete it, or save elsewhere")
    write_text(path, "")
    path.unlink()


def judge_rows(
    source: str,
    solutions: Sequence[Solution],
    stop_at_error: bool,
    temperature: float,
    seed: int,
    votes: int,
    **changes: Any,
) -> Iterator[Row]:
    tune_process()
    judge = load_judge(find_judge(source), **changes)
    if votes > 1 and not (judge.samples and temperature):
        raise UserError(
            "--votes would all be the same: they need a generative judge, at a temperature above 0"
        )
    judgments = judge_in_shards(
        judge, solutions, seed=seed, temperature=temperature, stop_at_error=stop_at_error, votes=votes
    )
    with progress("judge", len(solutions), "solution") as advance:
        for each, judgment in zip(solutions, judgments, strict=True):
            yield {"id": each.id, **judgment} | (
                {"status": each.fault, "first_error": None} if each.fault else {}
            )
            advance(1)
