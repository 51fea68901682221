"""Every search method, behind one function."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from stepwiser_jax.method.paths import PathScore
from stepwiser_jax.search.beam import beam_search
from stepwiser_jax.search.chunk_reset import chunk_reset
from stepwiser_jax.search.drafts import Draft, Result, Searcher
from stepwiser_jax.search.picking import PICKERS, Answers, Candidate, canonical_answers, vote_weight

Method = Literal["plain", "majority", "best_of_n", "weighted_vote", "chunk_reset", "beam"]

UNGUIDED = ("plain", "majority")
BRANCHES = 4


class Strategy(NamedTuple):
    method: Method
    size: int = 1
    """Whole solutions; for chunk-reset, attempts at a chunk; for beam search, candidates at a step."""
    path_score: PathScore | None = None

    @classmethod
    def of(cls, method: Method, size: int, path_score: PathScore) -> "Strategy":
        """Leaves out what the method has no use for."""
        scored = method not in (*UNGUIDED, "chunk_reset")
        return cls(method, 1 if method == "plain" else size, path_score if scored else None)


def search(
    searcher: Searcher, starts: Sequence[Draft], strategies: Sequence[Strategy], branches: int
) -> dict[Strategy, list[Result]]:
    """The strategies that pick among whole solutions share them. Each is charged for the ones that it looks at."""
    pools = _pools(searcher, starts, [strategy for strategy in strategies if strategy.method in PICKERS])

    def run(strategy: Strategy) -> list[Result]:
        match strategy.method:
            case "plain":
                return [
                    Result(draft) for draft in searcher.complete({(s.problem.id, "plain"): s for s in starts})
                ]
            case "chunk_reset":
                return chunk_reset(searcher, starts, strategy.size)
            case "beam":
                assert strategy.path_score
                return beam_search(searcher, starts, strategy.size, branches, strategy.path_score)
        return [_pick(strategy, drafts[: strategy.size], answers) for drafts, answers in pools]

    return {strategy: run(strategy) for strategy in strategies}


def baselines(searcher: Searcher, starts: Sequence[Draft], size: int) -> dict[str, list[Result]]:
    """What the policy does with no judge: greedy decoding, and a majority of `size`."""
    greedy = replace(searcher, sampling=replace(searcher.sampling, temperature=0.0))
    [decoded] = search(greedy, starts, [Strategy("plain")], BRANCHES).values()
    [voted] = search(searcher, starts, [Strategy("majority", size)], BRANCHES).values()
    return {"greedy": decoded, "majority": voted}


def _pools(
    searcher: Searcher, starts: Sequence[Draft], strategies: Sequence[Strategy]
) -> list[tuple[list[Draft], Answers]]:
    if not strategies:
        return []
    most, judged = (
        max(strategy.size for strategy in strategies),
        max(strategy.size if strategy.path_score else 0 for strategy in strategies),
    )
    drafts = searcher.complete({(s.problem.id, "sample", at): s for s in starts for at in range(most)})
    if places := [at for at in range(len(drafts)) if at % most < judged]:
        for at, draft in zip(places, searcher.judge_whole([drafts[at] for at in places]), strict=True):
            drafts[at] = draft
    pools = (drafts[start : start + most] for start in range(0, len(drafts), most))
    return [
        (pool, canonical_answers([draft.answer for draft in pool], searcher.task.same_answer))
        for pool in pools
    ]


def _pick(strategy: Strategy, drafts: list[Draft], answers: Answers) -> Result:
    by = strategy.path_score
    candidates = [
        Candidate(answer, draft.rank(by), vote_weight(draft.score(by), by)) if by else Candidate(answer)
        for draft, answer in zip(drafts, answers, strict=False)
    ]
    picked = drafts[PICKERS[strategy.method](candidates)]
    rejected = sum(len(draft.tokens) for draft in drafts) - len(picked.tokens)
    return Result(picked, rejected, sum(draft.judge_tokens for draft in drafts) if by else 0)
