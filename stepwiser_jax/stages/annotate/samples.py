"""The store of a policy's responses and rollouts. It keeps their tokens and grades them as they are read, so that
it rests on no checker, label rule, M or shard size."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from stepwiser_jax.runtime.hashing import fingerprint, seed_of
from stepwiser_jax.sampling.devices import Devices
from stepwiser_jax.sampling.requests import Sampling
from stepwiser_jax.search.policy import PolicyHandle
from stepwiser_jax.search.responses import respond
from stepwiser_jax.stages.annotate.rollouts import Annotation, Outcome, Outcomes, Plan, RolloutRounds
from stepwiser_jax.store.files import Row
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.tasks.pool import WORKERS
from stepwiser_jax.tasks.task import Problem, Task

Steps = Literal["chunks", "blank_lines"]


@dataclass(frozen=True)
class Drawing:
    """The inputs of a `samples` folder."""

    policy: PolicyHandle
    devices: Devices
    seed: int
    responses: int
    temperature: float
    max_tokens: int
    steps: Steps = "chunks"
    code: int = 1


class Samples:
    """Stores by shard of problems, and finds a problem's samples whichever shard they were drawn in."""

    def __init__(
        self, folder: Folder, drawing: Drawing, task: Task, shards: Iterable[Sequence[Problem]] = ()
    ) -> None:
        """`shards` are those that will be asked for, if known. They need not be read to see what they hold."""
        self._folder, self._drawing, self._task = folder, drawing, task
        self._sampling = Sampling(seed_of(drawing.seed, "annotate"), drawing.temperature)
        self._homes: dict[str, set[str]] = defaultdict(set)
        for shard in {name.removeprefix("responses-") for name in folder.names("responses")} - {
            *map(_name, shards)
        }:
            for key in folder.table(f"responses-{shard}")["id"].to_pylist():
                self._homes[key].add(shard)
        self.policy = drawing.policy.load(drawing.devices, drawing.max_tokens)

    def responses(self, problems: Sequence[Problem]) -> list[Row]:
        """A row for each problem, as `respond` gives."""
        own, count, longest = _name(problems), self._drawing.responses, self._drawing.max_tokens
        stored = {row["problem"]: row for shard in self._shards(problems) for row in self._responses(shard)}
        missing = [problem for problem in problems if problem.text not in stored]
        drawn = iter(
            respond(self.policy, self._task, missing, count, longest, self._sampling) if missing else ()
        )
        with ThreadPoolExecutor(WORKERS) as checkers:
            regraded = checkers.map(lambda p: p.text in stored and self._regrade(stored[p.text], p), problems)
            rows = [row or next(drawn) for row in regraded]
        if not self._folder.has(f"responses-{own}"):
            self._folder.write(f"responses-{own}", rows)
        for problem in problems:
            self._homes[problem.id].add(own)
        return rows

    def roll_out(
        self, problems: Sequence[Problem], annotations: Sequence[Annotation], plan: Plan, m: int
    ) -> None:
        """Gives each annotation the outcomes that `plan` asks for, drawing those that aren't stored."""
        known = self._outcomes(problems, annotations, m)
        rounds = RolloutRounds(self.policy, self._task, plan, m, self._drawing.max_tokens, known)
        if drawn := rounds.run(annotations, self._sampling):
            keys = fingerprint([(*_key(row), row["prefix"]) for row in drawn])
            self._folder.write(f"outcomes-{_name(problems)}-{keys}", drawn)

    def _shards(self, problems: Sequence[Problem]) -> list[str]:
        """Those that hold any of the problems; their own comes last."""
        own, others = (
            _name(problems),
            {shard for problem in problems for shard in self._homes.get(problem.id, ())},
        )
        return [*sorted(others - {own}), *[own] * self._folder.has(f"responses-{own}")]

    def _responses(self, shard: str) -> list[Row]:
        return self._folder.table(f"responses-{shard}").to_pylist()

    def _regrade(self, row: Row, problem: Problem) -> Row:
        def status(response: Row) -> str:
            text, truncated = self.policy.text(response["tokens"]), response["status"] == "truncated"
            return self._task.grade(problem.answer, text, truncated).status

        responses = [each | {"status": status(each)} for each in row["responses"]]
        return row | {"answer": problem.answer, "responses": responses}

    def _outcomes(self, problems: Sequence[Problem], annotations: Sequence[Annotation], m: int) -> Outcomes:
        """The stored ones that continue these very prefixes."""
        solutions = {(each.problem["id"], each.solution): each for each in annotations}
        prefixes = {
            (*key, cut): each.prefix_hash(cut)
            for key, each in solutions.items()
            for cut in range(1, len(each.chunks))
        }
        wanted = {each.problem["id"]: _drawn(each.problem) for each in annotations}

        def outcome(row: Row) -> Outcome:
            if "ids" not in row:
                return Outcome(row["status"], row["tokens"], checked=False)
            solution = solutions[row["id"], row["solution"]]
            status = solution.grade(
                self.policy, self._task, row["cut"], row["ids"], row["status"] == "truncated"
            )
            return Outcome(status, row["tokens"])

        def batches(shard: str) -> Iterator[list[Row]]:
            names = self._folder.names(f"outcomes-{shard}")
            # Format 1 stored no prefix, so its outcomes serve only the responses and answer that lie beside them.
            # One whose check timed out has no grade, and no tokens to get one by.
            same = {
                r["id"] for r in (self._responses(shard) if names else ()) if _drawn(r) == wanted.get(r["id"])
            }
            for batch in (batch for name in names for batch in self._folder.table(name).to_batches(1024)):
                yield [
                    row
                    for row in batch.to_pylist()
                    if (prefix := prefixes.get(_key(row)[:3]))
                    and row["index"] < m
                    and (row["prefix"] == prefix if "prefix" in row else row["id"] in same)
                    and ("ids" in row or row["status"] != "timed_out")
                ]

        known: Outcomes = {}
        with ThreadPoolExecutor(WORKERS) as checkers:
            for rows in (rows for shard in self._shards(problems) for rows in batches(shard)):
                known.update(zip(map(_key, rows), checkers.map(outcome, rows), strict=True))
        return known


def _name(problems: Sequence[Problem]) -> str:
    return fingerprint([problem.text for problem in problems])


def _key(row: Row) -> tuple[str, int, int, int]:
    return row["id"], row["solution"], row["cut"], row["index"]


def _drawn(row: Row) -> object:
    return row["prompt"], row["answer"], [response["tokens"] for response in row["responses"]]
