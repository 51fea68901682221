"""Compares the path scores on chains that a demo run never saw: python study/paths.py RUN_DIR"""

import random
import sys
from statistics import fmean
from typing import get_args

from stepwiser_jax import Judge
from stepwiser_jax.method.paths import PathScore, path_score
from stepwiser_jax.store.runs import read_run
from stepwiser_jax.tasks.chains import MODULUS, ChainsConfig, _work, draw_problems

PROBLEMS, PADDING = 200, 3
BEATS = {
    "Right over wrong": ("right", "wrong"),
    "Right over cut short, with no rule for a missing answer": ("right", "short"),
    "Right over wrong and padded": ("right", "wrong padded"),
    "Padding raises a right solution": ("right padded", "right"),
    "Padding raises a wrong one": ("wrong padded", "wrong"),
    "Accepted padding raises a right solution": ("right accepted", "right"),
    "Accepted padding raises a wrong one": ("wrong accepted", "wrong"),
}


def solutions(problem: str, source: random.Random) -> dict[str, list[str]]:
    """The wrong one slips once, after its first step. Padding repeats the first step."""
    count = len(problem) // 2
    slips = [0] * source.randrange(1, count) + [source.randrange(1, MODULUS)] + [0] * count
    right, wrong = _work(problem, [0] * count)[0], _work(problem, slips)[0]
    padded = {"right padded": right[:1] * PADDING + right, "wrong padded": right[:1] * PADDING + wrong}
    return {"right": right, "wrong": wrong, "short": right[: source.randrange(1, count)], **padded}


def main(run_dir: str) -> None:
    config = read_run(run_dir)["config"]
    chains, source, judge = ChainsConfig(**config["task"]["chains"]), random.Random(0), Judge.load(run_dir)
    seen = {problem.text for problem in draw_problems(chains, config["seed"])}
    drawn = dict.fromkeys(problem.text for problem in draw_problems(chains, config["seed"] + 1000))
    problems = [text for text in drawn if text not in seen][:PROBLEMS]
    written = [solutions(problem, source) for problem in problems]
    pairs = [(text, steps) for text, each in zip(problems, written, strict=True) for steps in each.values()]
    judgments = iter(judge.judge_many(pairs))
    judged = [{kind: next(judgments)["steps"] for kind in each} for each in written]
    for each in judged:  # As from a judge that scores a repeated step as it did the first time.
        each |= {f"{kind} accepted": each[kind][:1] * PADDING + each[kind] for kind in ("right", "wrong")}
    print(f"| | Pairs | {' | '.join(get_args(PathScore))} |")
    for title, kinds in BEATS.items():
        scores = [
            [[path_score(each[kind], by) for kind in kinds] for by in get_args(PathScore)] for each in judged
        ]
        known = [row for row in scores if not any(None in pair for pair in row)]
        shares = (
            100 * fmean(one > other + 1e-6 for one, other in column) for column in zip(*known, strict=True)
        )
        print(f"| {title} | {len(known)} | {' | '.join(f'{share:.1f}' for share in shares)} |")


if __name__ == "__main__":
    main(sys.argv[1])
