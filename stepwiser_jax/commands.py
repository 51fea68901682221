"""What each command does. Results go to stdout."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from stepwiser_jax import pipeline
from stepwiser_jax.config import Config
from stepwiser_jax.data.solutions import Solution, read_items, read_predictions, read_solutions
from stepwiser_jax.judging.judge import SHARD, Judgment, judge_solutions, load_step_judge
from stepwiser_jax.judging.scoring import score
from stepwiser_jax.planning import check as preflight
from stepwiser_jax.planning import plan as planning
from stepwiser_jax.report.text import describe_plan, describe_run, describe_scores
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.process import tune_process
from stepwiser_jax.runtime.progress import progress
from stepwiser_jax.runtime.settings import load_settings


def run(config: str, stages: str | None, overrides: list[str]) -> None:
    chosen = (
        [] if stages is None else [f"stages={json.dumps([stage.strip() for stage in stages.split(',')])}"]
    )
    settings = load_settings(Config, config, overrides + chosen)
    hosts.connect()
    tune_process()
    finished = pipeline.run(settings)
    hosts.on_first(lambda: print(describe_run(finished)))


def plan(config: str, overrides: list[str], topology: str, as_json: bool) -> None:
    report = planning.plan(load_settings(Config, config, overrides), topology)
    print(json.dumps(report) if as_json else describe_plan(report))


def check(config: str, overrides: list[str]) -> None:
    settings = load_settings(Config, config, overrides)
    hosts.connect()
    tune_process()
    preflight.check(settings, lambda line: hosts.on_first(lambda: print(line, flush=True)))


def judge(judge: str, file: str, temperature: float, seed: int) -> None:
    for key, judgment in _judge(judge, read_solutions(file), temperature, seed, stop_at_error=False):
        print(json.dumps({"id": key, **judgment}, default=str), flush=True)


def evaluate(
    data: str, judge: str | None, predictions: str | None, temperature: float, seed: int, as_json: bool
) -> None:
    items = read_items(data)
    if predictions is not None:
        report = score(items, read_predictions(predictions, items))
    else:
        judgments = dict(_judge(judge or "", items, temperature, seed, stop_at_error=True))
        too_long = sum(judgment["status"] == "too_long" for judgment in judgments.values())
        report = score(items, {key: judgment["first_error"] for key, judgment in judgments.items()}, too_long)
    print(json.dumps(report) if as_json else describe_scores(report))


def _judge(
    source: str, solutions: Sequence[Solution], temperature: float, seed: int, stop_at_error: bool
) -> Iterator[tuple[Any, Judgment]]:
    tune_process()
    judge = load_step_judge(source)
    with progress("judge", len(solutions), "solution", judge.sampler.tokens_processed) as advance:
        for start in range(0, len(solutions), SHARD):
            shard = solutions[start : start + SHARD]
            judgments = judge_solutions(judge, shard, seed, temperature, stop_at_error)
            yield from zip((solution.id for solution in shard), judgments, strict=True)
            advance(len(shard))
