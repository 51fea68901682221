"""Chunk-reset search: the policy writes a chunk, and draws it again if the judge rejects it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stepwiser_jax.search.drafts import Attempt, Draft, Result, Searcher


@dataclass
class Search:
    """The state of one problem."""

    draft: Draft
    rounds: list[list[Attempt]] = field(default_factory=lambda: [[]])
    """The attempts at each chunk."""

    def consider(self, attempt: Attempt, attempts: int) -> None:
        tried = self.rounds[-1]
        # Writing nothing is no way out of a rejection while the solution has no answer.
        evades = bool(tried) and not attempt.judged and self.draft.answer is None
        attempt.accepted = attempt.reply.verdict is True if attempt.reply else not evades
        tried.append(attempt)
        if not attempt.accepted and len(tried) < attempts:
            return
        best = attempt if attempt.accepted else max(tried, key=_score)
        best.kept, self.draft = True, best.draft
        self.rounds += [] if self.draft.finished else [[]]

    def result(self) -> Result:
        tried = [attempt for attempts in self.rounds for attempt in attempts]
        rejected = sum(len(attempt.rollout.tokens) for attempt in tried if not attempt.kept)
        return Result(self.draft, rejected, sum(attempt.judge_tokens for attempt in tried), self.rounds)


def chunk_reset(
    searcher: Searcher,
    starts: Sequence[Draft],
    attempts: int,
    watch: Callable[[list[Search]], None] = lambda _: None,
) -> list[Result]:
    """Searches all problems in step. When every attempt at a chunk is rejected, the best-scored one stays."""
    searches = [Search(start) for start in starts]
    while active := [search for search in searches if not search.draft.finished]:
        tries = searcher.extend(
            {(s.draft.problem.id, len(s.rounds), len(s.rounds[-1])): s.draft for s in active}
        )
        searcher.judge_attempts(tries)
        for search, attempt in zip(active, tries, strict=True):
            search.consider(attempt, attempts)
        watch(searches)
    return [search.result() for search in searches]


def _score(attempt: Attempt) -> float:
    return -1 if attempt.reply is None or attempt.reply.score is None else attempt.reply.score
