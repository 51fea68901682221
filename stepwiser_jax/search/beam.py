"""Step-level beam search: draw several next chunks, and go on from the best-scored paths."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

from stepwiser_jax.judging.interface import Key
from stepwiser_jax.method.paths import PathScore
from stepwiser_jax.search.drafts import Attempt, Draft, Result, Searcher


def beam_search(
    searcher: Searcher, starts: Sequence[Draft], size: int, branches: int, by: PathScore
) -> list[Result]:
    """Draws `size` chunks at the first step, keeps `size / branches` paths, and draws `branches` from each.

    A finished path keeps its place while it is among the best. Equal candidates are judged and kept once.
    """
    width, beams = max(1, size // branches), {start.problem.id: [start] for start in starts}
    written: Counter[str] = Counter()
    judged: Counter[str] = Counter()
    for depth in itertools.count():
        asked: dict[Key, Draft] = {
            (key, "beam", depth, rank, branch): draft
            for key, beam in beams.items()
            for rank, draft in enumerate(beam)
            for branch in range(0 if draft.finished else min(size, branches) if depth else size)
        }
        if not asked:
            break
        candidates: dict[str, dict[tuple[int, ...], Attempt]] = defaultdict(dict)
        for attempt in searcher.extend(asked):
            written[key := str(attempt.rollout.id[0])] += len(attempt.rollout.tokens)
            candidates[key].setdefault(tuple(attempt.draft.tokens), attempt)
        searcher.judge_attempts([attempt for each in candidates.values() for attempt in each.values()])
        for key, attempts in candidates.items():
            judged[key] += sum(attempt.judge_tokens for attempt in attempts.values())
            paths = [draft for draft in beams[key] if draft.finished] + [
                each.draft for each in attempts.values()
            ]
            beams[key] = sorted(paths, key=lambda draft: draft.rank(by), reverse=True)[:width]
    return [Result(best, written[key] - len(best.tokens), judged[key]) for key, (best, *_) in beams.items()]
