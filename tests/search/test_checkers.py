import json

import pytest

from stepwiser_jax import Solver

TASK = """
from stepwiser_jax import Grade, Problem, Task

class Anything(Task):
    @staticmethod
    def generate(seed):
        return [(split, Problem(split, "yes")) for split in ("train", "validation", "test")]

    def check(self, answer, response):
        return Grade("correct" if answer == "yes" else "incorrect")

    def same_answer(self, one, other):
        return True
"""


@pytest.fixture
def run(stored_run, tmp_path):
    """Its task's file is named by a path from where the run was started, which is not here."""
    record = json.loads((stored_run / "run.json").read_text())
    record["config"]["task"] |= {"chains": None, "custom": "mine.py:Anything"}
    (stored_run / "run.json").write_text(json.dumps(record))
    (tmp_path / "mine.py").write_text(TASK)
    return stored_run


def test_solve_grades_with_the_runs_own_task(run, command, tmp_path):
    rows = [{"q": "3+4*2", "answer": "yes"}, {"q": "1+" * 200, "answer": "yes"}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    words = ["solve", "--policy", run / "sft", "--method", "plain", "--max-tokens", 48]
    words += ["--file", tmp_path / "rows.json", "--field", "problem=q"]
    results = map(json.loads, command(*words)[1].splitlines())
    assert [(row["status"], row["correct"]) for row in results] == [("ok", True), ("too_long", False)]
    (tmp_path / "mine.py").rename(tmp_path / "moved.py")
    assert "name it with --task" in command(*words)[2]
    assert "1 of 2 answers" in command(*words, "--task", f"{tmp_path}/moved.py:Anything")[2]


def test_a_solvers_votes_are_counted_by_the_runs_own_task(run):
    """With all answers alike, the first solution wins."""
    problems = [f"{a}+{b}*2" for a in range(4) for b in range(1, 5)]
    own, maths = (
        Solver.load(run, max_tokens=48, task=task) for task in (None, "stepwiser_jax.tasks.maths:Maths")
    )
    first, *voted = (
        [each["answer"] for each in solver.solve(problems, "majority", size=size)]
        for solver, size in ((own, 1), (own, 9), (maths, 9))
    )
    assert [all(a in (b, None) for a, b in zip(first, each, strict=True)) for each in voted] == [True, False]
