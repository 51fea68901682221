"""Trains SmolLM2-135M as a classifier and as a generative judge, on its own labels for MAWPS.

Each is scored on the labels of held-out problems, beside baselines that know only where a step stands, and on
ProcessBench GSM8K. Run it from the repository's root, with STEPWISER_DATA set. It resumes.
"""

import argparse
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from stepwiser_jax import pipeline
from stepwiser_jax.config import Config
from stepwiser_jax.data.loading import load_task
from stepwiser_jax.data.predictions import from_judgments
from stepwiser_jax.data.solutions import Solution
from stepwiser_jax.judging.judge import judge_solutions
from stepwiser_jax.judging.loading import find_judge, load_judge
from stepwiser_jax.judging.scoring import score
from stepwiser_jax.method.step_metrics import JudgedStep, balanced_accuracy
from stepwiser_jax.runtime.process import tune_process
from stepwiser_jax.runtime.progress import log_to_stderr
from stepwiser_jax.runtime.settings import load_settings
from stepwiser_jax.sampling.devices import Devices
from stepwiser_jax.stages.evaluate import load_items
from stepwiser_jax.store.files import Row
from stepwiser_jax.tasks.task import Problem, Task

# Each validates only at its last step, so that the held-out labels choose no checkpoint.
JUDGES = {
    "classifier": (
        "judge.kind=classifier annotate.problems=1024 train_judge.steps=256 train_judge.validate_every=256 "
        "train_judge.batch=16 train_judge.mini_batch=16 train_judge.together=8 train_judge.length=512 "
        "train_judge.learning_rate=1e-4 train_judge.schedule=cosine train_judge.warmup_updates=8 "
        "train_judge.max_prompt_tokens=192"
    ),
    "generative": (
        "judge.max_tokens=8 train_judge.steps=20 train_judge.validate_every=20 train_judge.learning_rate=2e-5 "
        "train_judge.max_prompt_tokens=192"
    ),
}
PLACES: dict[str, Callable[[Row, int], Hashable]] = {
    "index": lambda row, at: at,
    "index and steps left": lambda row, at: (at, len(row["chunks"]) - at),
}


def by_place(
    place: Callable[[Row, int], Hashable], train: Sequence[Row], held_out: Sequence[Row]
) -> list[JudgedStep]:
    """At each place, the verdict that gives the best balanced accuracy on the training labels."""
    seen = Counter((place(row, at), label) for row in train for at, label in enumerate(row["labels"]))
    totals = Counter(label for row in train for label in row["labels"])

    def verdict(where: Hashable) -> bool:
        return seen[where, True] / totals[True] > seen[where, False] / totals[False]

    return [
        JudgedStep(row["id"], at, label, verdict(place(row, at)), None)
        for row in held_out
        for at, label in enumerate(row["labels"])
    ]


def familiar(task: Task) -> set[str]:
    """Held-out problems that have a training problem's words apart from its numbers, or its worked solution."""

    def marks(problem: Problem) -> set[str | None]:
        return {" ".join(re.findall("[a-z]+", problem.text.lower())), problem.solution}

    trained = set().union(*map(marks, task.splits["train"])) - {None}
    return {problem.id for problem in task.splits["validation"] if marks(problem) & trained}


def against_places(
    steps: Sequence[JudgedStep], train: Sequence[Row], held_out: Sequence[Row]
) -> dict[str, Any]:
    ids = {row["id"] for row in held_out}
    steps = [step for step in steps if step.problem in ids]
    baselines = {name: by_place(place, train, held_out) for name, place in PLACES.items()}
    return {
        "problems": len(ids),
        "steps": len(steps),
        **balanced_accuracy(steps),
        "baselines": {name: balanced_accuracy(baseline) for name, baseline in baselines.items()},
        "gain_over": {name: balanced_accuracy(steps, baseline) for name, baseline in baselines.items()},
    }


def measure(config: Config) -> Iterator[dict[str, Any]]:
    if config.train_judge.validate_every < config.train_judge.steps:
        raise SystemExit("the held-out labels would choose the checkpoint; raise train_judge.validate_every")
    done, task = pipeline.run(config), load_task(config.task, config.seed)
    train, held_out = (list(done["label"].rows(f"solutions-{split}")) for split in ("train", "validation"))
    judge = load_judge(find_judge(str(done["train_judge"].path)), Devices(config=config.sampler))
    judgments = judge_solutions(
        judge, [Solution(row["id"], row["problem"], row["chunks"]) for row in held_out]
    )
    steps = [
        JudgedStep(row["id"], at, label, step["verdict"] and step["verdict"] == "positive", step["score"])
        for row, judgment in zip(held_out, judgments, strict=True)
        for at, (label, step) in enumerate(zip(row["labels"], judgment["steps"], strict=False))
    ]
    seen = familiar(task)
    yield {
        "held_out": against_places(steps, train, held_out),
        "unfamiliar": against_places(steps, train, [row for row in held_out if row["id"] not in seen]),
        "seconds": {stage: folder.summary["seconds"] for stage, folder in done.items()},
    }
    if config.evaluate.data:  # Not by the stage, which would take as long again for the untrained model.
        items = load_items(config.evaluate, task)
        rows = (
            {"id": item.id, **judged}
            for item, judged in zip(items, judge_solutions(judge, items, stop_at_error=True), strict=True)
        )
        report = score(items, from_judgments(rows))
        yield {key: report[key] for key in ("subsets", "f1_coin_flip", "unparsable", "too_long")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--judges", nargs="+", choices=JUDGES, default=list(JUDGES))
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value")
    options = parser.parse_args()
    if not (data := os.environ.get("STEPWISER_DATA")):
        parser.error("STEPWISER_DATA must name a folder that holds mawps/ and processbench/")
    tune_process()
    log_to_stderr()
    shared = [f"task.data={Path(data, 'mawps')}", f"evaluate.data={Path(data, 'processbench/gsm8k.json')}"]
    shared.append("stages=[segment, sft, annotate, label, train_judge]")
    for name in options.judges:
        config = load_settings(
            Config, "study/smollm2.yaml", [*shared, *JUDGES[name].split(), *options.overrides]
        )
        for figures in measure(config):
            print(json.dumps({name: figures}), flush=True)


if __name__ == "__main__":
    main()
