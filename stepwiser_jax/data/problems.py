"""From a config to a task: reading problems, dropping unusable ones, and splitting by problem."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, Self

import pydantic
from pydantic import Field, PositiveFloat

from stepwiser_jax.data.rated import read_rated
from stepwiser_jax.data.records import Record, clean, find_files, read_records
from stepwiser_jax.data.tfds import read_tfds
from stepwiser_jax.method.verdicts import BOX, last_box
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import seed_of
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.tasks import custom
from stepwiser_jax.tasks.chains import Chains, ChainsConfig, draw_problems
from stepwiser_jax.tasks.maths import Maths
from stepwiser_jax.tasks.rated import Rated, RatedSteps
from stepwiser_jax.tasks.task import Problem, Split, Task, problem_id

_SPLIT_NAMES: dict[str, Split] = {
    "test": "test",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
}


class TaskConfig(Settings):
    data: str | None = None
    """Maths problems: a file, a folder, `hf:owner/name[/path]` or `tfds:NAME`."""
    chains: ChainsConfig | None = None
    """Generated problems, in place of `data`."""
    steps: str | None = None
    """Labelled steps, in place of `data`: PRM800K, Math-Shepherd or TRL's stepwise format."""
    custom: str | None = None
    """Your own subclass of `Task`, as `file.py:Name` or `module:Name`. With `data`, it only checks answers."""
    options: dict[str, Any] = Field(default_factory=dict)
    """For the custom task's `generate`."""
    validation_share: float = Field(0.05, gt=0, lt=0.5)
    """Held out of the training problems, if the data has no validation split."""
    test_share: float = Field(0.05, gt=0, lt=0.5)
    """Likewise."""
    check_seconds: PositiveFloat = 5.0
    """The time that math-verify gets for one answer."""

    @pydantic.model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(source is not None for source in (self.data or self.custom, self.chains, self.steps)) != 1:
            raise ValueError("set exactly one of data (or custom), chains and steps, and the others to null")
        if self.options and (self.data or not self.custom):
            raise ValueError("options are for a custom task that generates its problems")
        return self


def load_task(config: TaskConfig, seed: int) -> Task:
    if config.chains:
        drawn: Iterable[tuple[Split, Problem]] = (("train", p) for p in draw_problems(config.chains, seed))
        return Chains(*split_problems(drawn, config), seed)
    if config.steps:
        return _rated_task(config.steps, config)
    if config.custom:
        kind, identity = custom.load_class(config.custom)
        drawn = read_problems(config.data) if config.data else custom.generate(kind, seed, config.options)
        task = kind(*split_problems(drawn, config))
        task.identity = identity
        return task
    assert config.data
    return Maths(*split_problems(read_problems(config.data), config), config.check_seconds)


def _rated_task(source: str, config: TaskConfig) -> RatedSteps:
    solutions: dict[str, dict[Rated, None]] = defaultdict(dict)
    posed: dict[tuple[Split, str], Problem] = {}
    dropped: Counter[str] = Counter()
    for split, record in _read_splits(source):
        if not (found := read_rated(record)):
            dropped["no_label"] += 1
            continue
        key = problem_id(found[0].problem)
        posed.setdefault((split, key), Problem(found[0].problem.strip(), ""))
        if solutions[key].keys() >= set(found):
            dropped["repeated_solution"] += 1
        solutions[key] |= dict.fromkeys(found)
    splits, others = split_problems(((split, p) for (split, _), p in posed.items()), config)
    return RatedSteps(splits, {**dropped, **others}, {key: list(rated) for key, rated in solutions.items()})


def read_problems(source: str) -> Iterator[tuple[Split, Problem]]:
    return ((split, read_problem(record)) for split, record in _read_splits(source))


def read_problem_ids(source: str) -> set[str]:
    """Of a file of problems or of labelled steps."""
    ids: set[str] = set()
    for _, record in _read_splits(source):
        posed = any(isinstance(record.fields.get(name), str) for name in ("problem", "question"))
        texts = (
            [record.text("problem", "question")] if posed else [each.problem for each in read_rated(record)]
        )
        ids.update(map(problem_id, texts))
    return ids


def _read_splits(source: str) -> Iterator[tuple[Split, Record]]:
    """Each row with the split that its source puts it in. In a folder, a file's name gives its split."""
    if source.startswith("tfds:"):
        rows = read_tfds(source.removeprefix("tfds:"))
    else:
        files = find_files(source)
        rows = (
            (file.stem if len(files) > 1 else "", record) for file in files for record in read_records(file)
        )
    for name, record in rows:
        named = [_SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_NAMES]
        yield named[0] if named else "train", record


def read_problem(record: Record) -> Problem:
    text = record.text("problem", "question").strip()
    answer = record.pick("answer", "final_answer", "solution")
    solution = record.text("solution") if record.fields.get("solution") is not None else None
    if isinstance(answer, bool) or not isinstance(answer, str | int | float | None):
        raise record.error(f"the answer must be text or a number, not {answer!r:.40}")
    if isinstance(answer, str) and "####" in answer and answer != solution:  # GSM8K
        worked, _, answer = clean(answer).rpartition("####")
        solution, answer = re.sub("<<.*?>>", "", worked).strip(), answer.replace(",", "")
    elif not record.fields.keys() & {"answer", "final_answer"}:
        answer = _only_answer(solution or "")
    if isinstance(answer, float):  # LaTeX would read 1e-07 as a product with Euler's number.
        answer = f"{Decimal(repr(answer)):f}" if abs(answer) < float("inf") else None
    answer = "" if answer is None else clean(str(answer)).strip()
    if solution and not last_box(solution):
        gap = "\n\n" if "\n\n" in solution else "\n"
        solution = f"{solution.rstrip()}{gap}The answer is {BOX}{answer}}}."
    return Problem(text, answer, solution or None)


def _only_answer(solution: str) -> str | None:
    """What the solution boxes, unless its boxes differ: then none of them is the whole answer."""
    answers = set()
    while box := last_box(solution):
        answers.add(box.content.strip())
        solution = solution[: box.start]
    return answers.pop() if len(answers) == 1 else None


def split_problems(
    problems: Iterable[tuple[Split, Problem]], config: TaskConfig
) -> tuple[dict[Split, list[Problem]], dict[str, int]]:
    """The usable problems of each split, in an order set by their hashes, and the count of the rest by reason.

    A split that the data lacks is taken from the training problems by hash, so no seed or file order
    moves a problem between splits. A problem found in several splits stays in the most held-out one.
    """
    shares: dict[Split, float] = {
        "test": config.test_share,
        "validation": config.validation_share,
        "train": 1,
    }
    kept: dict[str, tuple[Split, Problem]] = {}
    dropped: Counter[str] = Counter()
    for split, problem in sorted(problems, key=lambda pair: list(shares).index(pair[0])):
        if not problem.text:
            dropped["no_problem"] += 1
        elif not config.steps and re.sub(r"\\text|[\s{}]", "", problem.answer).lower() in ("", "proof"):
            dropped["no_answer"] += 1
        elif kept.setdefault(problem.id, (split, problem))[1] is not problem:
            dropped["duplicate"] += 1
    if not kept:
        raise UserError(f"the task has no usable problem; dropped: {dict(dropped) or 'none'}")
    given = {split for split, _ in kept.values()}
    test, validation = (0 if split in given else shares[split] for split in ("test", "validation"))
    splits: dict[Split, list[Problem]] = {"train": [], "validation": [], "test": []}
    for key, (split, problem) in sorted(kept.items()):
        if split == "train" and (place := seed_of("split", key) / 2**64) < test + validation:
            split = "test" if place < test else "validation"
        splits[split].append(problem)
    if empty := [split for split, members in splits.items() if not members]:
        raise UserError(
            f"the task's {len(kept)} problem(s) leave the {empty[0]} split empty; add more, or raise its share"
        )
    return splits, dict(dropped)
