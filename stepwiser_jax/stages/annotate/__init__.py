"""Estimates Q after each chunk of the policy's own solutions, by Monte Carlo rollouts.

Responses and outcomes go to a `samples` folder that doesn't depend on M, the label rule or how much is
labelled. This stage draws only what that folder lacks, and writes the solutions that `label` reads.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveFloat, PositiveInt

from stepwiser_jax.data.solutions import read_solutions
from stepwiser_jax.method.chunks import find_paragraphs
from stepwiser_jax.method.metrics import percent
from stepwiser_jax.method.sequential import Estimate, Labeller, all_rollouts, estimates
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import fingerprint, seed_of
from stepwiser_jax.runtime.progress import log, progress
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.sampling.devices import Devices
from stepwiser_jax.search.policy import PolicyHandle
from stepwiser_jax.stages import Checker, Hashed
from stepwiser_jax.stages.annotate.rollouts import Annotation
from stepwiser_jax.stages.annotate.samples import Drawing, Samples, Steps
from stepwiser_jax.store.files import Row
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.store.inputs import as_record, differences
from stepwiser_jax.store.runs import borrow
from stepwiser_jax.store.upgrade import UNCHECKED
from stepwiser_jax.tasks.task import Problem, Split, Status, Task, problem_id

if TYPE_CHECKING:
    from stepwiser_jax.workflow import Workflow

SPLITS: tuple[Split, ...] = ("train", "validation")


class AnnotateConfig(Settings):
    problems: PositiveInt | None = None
    """Training problems to use, before the pass-rate filter; null for all."""
    validation_problems: PositiveInt = 256
    """Likewise."""
    responses: int = Field(16, ge=2)
    """Per problem. Problems whose responses are all right or all wrong are dropped."""
    solutions: PositiveInt = 16
    """Distinct responses labelled per problem, right and wrong ones in turn."""
    steps: Steps = "chunks"
    """What is labelled: the policy's chunks, or the text between its blank lines."""
    rollouts: PositiveInt = 16
    """M: per chunk."""
    adaptive: bool = False
    """Draw only as many of the M rollouts as the label rule needs."""
    certainty: float = Field(0.98, gt=0.5, le=1)
    """With `adaptive` and a relative rule: stop when all M would give the same label with this chance."""
    stop_when_enough: bool = False
    """Stop at the number of examples that `train_judge` will read, labelling few solutions of many problems."""
    temperature: PositiveFloat = 1.0
    """Of responses and rollouts."""
    max_tokens: PositiveInt = 8192
    """Of a response, and of a prefix with its rollout."""
    shard_problems: PositiveInt = 256
    """Problems per committed shard: the most that an interruption loses on each host. It changes results only with
    `stop_when_enough`, which stops at a shard's end."""


@dataclass(frozen=True)
class Budget:
    """What `train_judge` will read."""

    examples: int
    balanced: bool
    by_solution: bool
    """Whether an example is a whole solution, and not a step."""
    min_confidence: float

    def count(self, labeller: Labeller, rows: Sequence[Row]) -> Counter[bool]:
        """The examples of each class. A solution counts for each class that it has a step of."""
        counts: Counter[bool] = Counter()
        for q in (q_of(row, solution) for row in rows for solution in row["solutions"]):
            labels = [
                label.positive for label in labeller.labels(q) if label.confidence >= self.min_confidence
            ]
            counts.update(set(labels) if self.by_solution else labels)
        return counts

    def met_by(self, counts: Counter[bool]) -> bool:
        fewer, more = sorted((counts[True], counts[False]))
        if self.by_solution:  # Balancing keeps every solution that has a step of the rarer class.
            return (fewer if self.balanced else more) >= self.examples
        return fewer + (fewer if self.balanced else more) >= self.examples


class Given(dict[str, list[list[str]]]):
    """By problem id, the steps of each solution that the user brings."""

    def identity(self) -> str:
        return fingerprint(self)


def inputs(flow: "Workflow") -> "Inputs | Folder":
    c, config, labeller = flow.config, flow.config.annotate, flow.config.label.labeller()
    if c.reuse.annotations:
        return _checked(borrow(c.reuse.annotations, "annotate"), flow.policy, labeller)
    drawing = Drawing(
        flow.policy,
        flow.devices,
        c.seed,
        config.responses,
        config.temperature,
        config.max_tokens,
        config.steps,
    )
    examples = c.train_judge.steps * c.train_judge.batch
    return Inputs(
        config,
        flow.policy,
        flow.devices,
        c.seed,
        drawing,
        flow.find("samples", drawing),
        flow.checker,
        flow.problems("train"),
        flow.problems("validation"),
        _read_given(c.reuse.solutions, flow.task) if c.reuse.solutions else None,
        labeller if config.adaptive or config.stop_when_enough else None,
        Budget(examples, c.label.balance, c.judge.one_pass, c.label.min_confidence)
        if config.stop_when_enough
        else None,
    )


@dataclass(frozen=True)
class Inputs:
    annotate: AnnotateConfig
    policy: PolicyHandle
    devices: Devices
    seed: int
    drawing: Drawing
    samples: Folder
    checker: Checker
    train: Hashed[Problem]
    validation: Hashed[Problem]
    solutions: Given | None
    label: Labeller | None
    budget: Budget | None
    code: int = 1

    @property
    def unused(self) -> set[str]:
        relative = self.annotate.adaptive and self.label and self.label.rule.name != "abs_q"
        used = {"annotate.certainty": relative, "annotate.shard_problems": self.budget, "drawing": False}
        return {key for key in used if not used[key]}

    def run(self, folder: Folder) -> dict[str, Any]:
        hosts.on_first(self.samples.save)
        shards = {
            "train": self._shards(self.train, self.annotate.problems),
            "validation": self._shards(self.validation, self.annotate.validation_problems),
        }
        samples = Samples(self.samples, self.drawing, self.checker.task, itertools.chain(*shards.values()))
        annotator = _Annotator(self, samples, folder)
        annotator.cover("train", shards["train"], self.budget)
        annotator.cover("validation", shards["validation"])
        summary = hosts.on_first(lambda: _summarise(folder))
        if self.solutions and (left := sum(map(len, self.solutions.values())) - summary["solutions"]):
            log.warning(
                f"{left} of the given solutions are no use for training: repeats, those past annotate's limits, and "
                "those to problems that the policy always or never solves. The label command labels every row."
            )
        return summary

    def _shards(self, problems: Sequence[Problem], limit: int | None) -> list[list[Problem]]:
        chosen = [each for each in problems if self.solutions is None or each.id in self.solutions][:limit]
        size = self.annotate.shard_problems
        return [chosen[start : start + size] for start in range(0, len(chosen), size)]


def _checked(annotated: Folder, policy: PolicyHandle, labeller: Labeller) -> Folder:
    """Refuses borrowed annotations that would give wrong labels."""
    if (drawn_by := annotated.inputs["policy"]["model"]) != (model := as_record(policy.model)):
        raise UserError(
            f"the reused annotations are from {drawn_by}, but this run had already borrowed the policy {model}; "
            "use a new run_dir"
        )
    if annotated.inputs["annotate"]["adaptive"] and any(
        differences(annotated.inputs["label"], as_record(labeller))
    ):
        raise UserError(
            "the reused annotations have only the rollouts that their own label settings needed: "
            f"{annotated.inputs['label']}. Use those, or reuse the policy and annotate again."
        )
    return annotated


def _read_given(source: str, task: Task) -> Given:
    usable = {problem.id for split in SPLITS for problem in task.splits[split]}
    solutions, given = list(read_solutions(source)), defaultdict(list)
    for solution in solutions:
        if (key := problem_id(solution.problem)) in usable and not solution.fault:
            given[key].append(solution.steps)
    if not given:
        raise UserError(f"no row of {source} poses one of the task's training or validation problems")
    if others := len(solutions) - sum(map(len, given.values())):
        log.warning(
            f"{others} rows of {source} are skipped: unusable, or of a test problem or one that the task lacks"
        )
    return Given(given)


def q_of(row: Row, solution: Row) -> list[Estimate]:
    """Q before the first chunk and after each, for a solution in a row that this stage wrote."""
    responses = [status == "correct" for status in row["responses"]]
    outcomes = [[status == "correct" for status in drawn] for drawn in solution["outcomes"]]
    return estimates(responses, outcomes, solution["correct"], row["rollouts"])


@dataclass
class _Annotator:
    inputs: Inputs
    samples: Samples
    folder: Folder

    def cover(self, split: Split, parts: list[list[Problem]], until: Budget | None = None) -> None:
        """Commits a shard for each part of the split's problems, or enough of them to meet `until`."""
        turns = range(self.inputs.annotate.solutions)
        # When it may stop early, every problem has one solution labelled before any has two.
        passes = [turns[turn : turn + 1] for turn in turns] if until else [turns]
        shards = {
            f"{split}-{ranks.start:03d}-{at:05d}": (part, ranks)
            for ranks in passes
            for at, part in enumerate(parts)
        }
        hosts.on_first(lambda: self._discard_other_sizes(split, {name: shards[name][0] for name in shards}))
        names = list(shards)
        missing = set(self.folder.missing(names))
        done = sum(len(shards[name][0]) for name in shards.keys() - missing)
        with progress(f"annotate {split}", len(passes) * sum(map(len, parts)), "problem", done) as advance:

            def commit(wave: list[str]) -> None:
                todo = [name for name in wave if name in missing]
                for name in self.folder.make(todo, lambda name: self._annotate(*shards[name])):
                    advance(len(shards[name][0]))

            if until:
                # Within one pass, or two hosts would draw the same problems' responses at once.
                self._commit_until(until, names, min(hosts.count(), len(parts)) or 1, commit)
            else:
                commit(names)

    def _discard_other_sizes(self, split: Split, shards: dict[str, list[Problem]]) -> None:
        """After a change of `shard_problems`. They are made again from `samples`."""
        if names := self.folder.names(split):
            held = self.folder.table(names[-1])["id"].to_pylist()
            self.folder.discard(names if held != [each.id for each in shards.get(names[-1], ())] else [])

    def _commit_until(
        self, budget: Budget, names: list[str], width: int, commit: Callable[[list[str]], None]
    ) -> None:
        """Goes in waves of `width` shards, and keeps the same shards on any number of hosts."""
        assert self.inputs.label
        counts: Counter[bool] = Counter()
        for start in range(0, len(names), width):
            commit(wave := names[start : start + width])
            rows = [row for name in hosts.share(wave) for row in self.folder.table(name).to_pylist()]
            mine = budget.count(self.inputs.label, rows)
            for used, (positive, negative) in enumerate(hosts.gather([mine[True], mine[False]]), start + 1):
                counts.update({True: positive, False: negative})
                if budget.met_by(counts):
                    hosts.on_first(functools.partial(self.folder.discard, names[used:]))
                    return
        log.warning(f"the problems give fewer than the {budget.examples} examples that train_judge reads")

    def _annotate(self, problems: list[Problem], ranks: range) -> Sequence[Row]:
        """A row per problem, with those of its solutions whose turn is in `ranks`."""
        config, labeller, rows = self.inputs.annotate, self.inputs.label, self.samples.responses(problems)
        chosen = [list(itertools.islice(self._solutions(row), ranks.start, ranks.stop)) for row in rows]
        adaptive = (
            labeller
            and config.adaptive
            and functools.partial(labeller.next_rollouts, certainty=config.certainty)
        )
        self.samples.roll_out(
            problems, [*itertools.chain(*chosen)], adaptive or all_rollouts, config.rollouts
        )
        return list(map(self._describe, rows, chosen))

    def _solutions(self, row: Row) -> Iterator[Annotation]:
        """A problem's distinct, finished solutions, right and wrong in turn; none if it fails the filter."""
        statuses = [response["status"] for response in row["responses"]]
        if not 0 < statuses.count("correct") < len(statuses):
            return
        sides: dict[bool, dict[tuple[Any, ...], Annotation]] = {True: {}, False: {}}
        for solution, status in self._candidates(row):
            if status not in ("truncated", "timed_out"):
                sides[solution.correct].setdefault((*solution.tokens, *solution.chunks), solution)
        first = seed_of(self.inputs.seed, "first", row["id"]) % 2 == 0
        for pair in itertools.zip_longest(sides[first].values(), sides[not first].values()):
            yield from (solution for solution in pair if solution and solution.chunks)

    def _candidates(self, row: Row) -> Iterator[tuple[Annotation, Status]]:
        """The policy's responses, or the solutions that the user brings, each with its grade."""
        policy, config = self.samples.policy, self.inputs.annotate
        if self.inputs.solutions is None:
            for index, each in enumerate(row["responses"]):
                pieces = policy.sampler.tokenizer.pieces(tokens := each["tokens"])
                chunks = policy.chunks(tokens) if config.steps == "chunks" else find_paragraphs(pieces)
                yield Annotation(row, index, tokens, each["status"] == "correct", chunks), each["status"]
            return
        for steps in self.inputs.solutions[row["id"]]:
            if config.steps == "blank_lines":
                steps = [part.text for step in steps for part in find_paragraphs([step.encode()])]
            room = policy.room(row["prompt"], config.max_tokens)
            yield Annotation.given(policy, self.inputs.checker.task, row, steps, room)

    def _describe(self, row: Row, annotations: list[Annotation]) -> Row:
        return {
            "id": row["id"],
            "problem": row["problem"],
            "responses": [response["status"] for response in row["responses"]],
            "response_tokens": sum(len(response["tokens"]) for response in row["responses"]),
            "rollouts": self.inputs.annotate.rollouts,
            "solutions": [
                {
                    "index": each.solution,
                    "correct": each.correct,
                    "chunks": [chunk.text for chunk in each.chunks],
                    "outcomes": [[outcome.status for outcome in drawn] for drawn in each.outcomes],
                    "rollout_tokens": sum(outcome.tokens for drawn in each.outcomes for outcome in drawn),
                    "unchecked": sum(not outcome.checked for drawn in each.outcomes for outcome in drawn),
                }
                for each in annotations
            ],
        }


def _summarise(folder: Folder) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    responses: Counter[str] = Counter()
    rollouts: Counter[str] = Counter()
    unchecked = 0
    for split in SPLITS:
        for row in folder.rows(f"{split}-000"):
            responses.update(row["responses"])
            counts.update(problems=1, too_long=not row["responses"], response_tokens=row["response_tokens"])
            counts.update(kept_problems=0 < row["responses"].count("correct") < len(row["responses"]))
        solutions = counts["solutions"]
        for solution in (solution for row in folder.rows(split) for solution in row["solutions"]):
            rollouts.update(status for drawn in solution["outcomes"] for status in drawn)
            unchecked += solution.get("unchecked", 1)  # A shard of format 1 has no other kind.
            counts.update(
                solutions=1, chunks=len(solution["chunks"]), rollout_tokens=solution["rollout_tokens"]
            )
        if counts["solutions"] == solutions:
            raise UserError(
                f"no {split} problem has both right and wrong responses to label (so far: {dict(responses)}). "
                "Use more problems or responses, fine-tune for longer, or raise annotate.max_tokens."
            )
    if counts["chunks"] < 1.2 * counts["solutions"]:
        log.warning(
            f"{counts['solutions']} solutions have only {counts['chunks']} steps, so most labels are just the final "
            "answer's grade: see annotate.steps, and how the worked solutions are cut"
        )
    everything = responses + rollouts
    for status, advice in (("truncated", "annotate.max_tokens"), ("timed_out", "task.check_seconds")):
        if everything[status] > 0.05 * everything.total():
            log.warning(
                f"{everything[status]} of {everything.total()} samples are {status}, and count as wrong: see {advice}"
            )
    if unchecked:
        log.warning(UNCHECKED)
    return {
        **({"note": UNCHECKED} if unchecked else {}),
        **{name: int(count) for name, count in counts.items()},
        "pass_rate": percent(responses["correct"], responses.total()),
        "responses": dict(responses),
        "rollouts": dict(rollouts),
        "generated_tokens": counts["response_tokens"] + counts["rollout_tokens"],
    }
