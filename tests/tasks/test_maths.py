import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from stepwiser_jax.tasks.maths import Maths


@pytest.fixture(scope="module")
def maths():
    with closing(Maths({}, {}, seconds=30)) as task:
        yield task


@pytest.mark.parametrize(
    ("answer", "response", "status"),
    [
        ("12", "\\boxed{7} no wait, \\boxed{12}", "correct"),
        ("\\frac12", "\\boxed{0.5} no wait, \\boxed{0.25}", "incorrect"),
        ("3^{-60}", "\\boxed{3^{-61}}", "incorrect"),
        ("3^{-60}", "\\boxed{\\frac{1}{3^{60}}}", "correct"),
        ("0.0000001", "\\boxed{0.0000002}", "incorrect"),
        ("0.0000001", "\\boxed{-0.0000001}", "incorrect"),
        ("0.0000001", "\\boxed{10^{-7}}", "correct"),
        ("0", "\\boxed{0.0000002}", "incorrect"),
        ("(1, 0.0000001)", "\\boxed{(1, 0.0000002)}", "incorrect"),
        ("0.05\\%", "\\boxed{0.0005}", "correct"),
        ("\\frac{1}{3}", "\\boxed{0.333333}", "correct"),
        ("\\frac{x+1}{10000}", "\\boxed{\\frac{x}{10000} + \\frac{1}{10000}}", "correct"),
        ("x+y-1=0", "\\boxed{x+y=1}", "correct"),
        ("x-1>0", "\\boxed{x>1}", "correct"),
        ("x=0.0000001", "\\boxed{x=0.0000002}", "incorrect"),
        ("18", "\\boxed{18.0}", "correct"),
        ("1000", "\\boxed{\\$1,000}", "correct"),
        ("0", "\\boxed{0}", "correct"),
        ("x^2+2x+1", "\\boxed{(x+1)^2}", "correct"),
        ("18", "She makes 9 * 2 = 18 dollars.\nThe answer is 18", "correct"),
        ("18", "I can't tell.", "no_answer"),
        ("18", "18, so \\boxed{}", "no_answer"),
        ("18", "\\boxed{18} or rather \\boxed{1", "no_answer"),
    ],
)
def test_answers(maths, answer, response, status):
    assert maths.check(answer, response).status == status


def test_a_response_cut_off_by_the_cap_is_truncated_and_not_merely_wrong(maths):
    assert maths.grade("18", "\\boxed{18} and then", truncated=True).status == "truncated"


def test_a_tower_of_powers_is_given_up_and_shifts_no_other_result():
    responses = [f"\\boxed{{\\frac{{{2 * n}}}{{2}}}}" for n in range(12)]
    responses[3] = "\\boxed{7^{7^{7^{7^{7}}}}}"
    with closing(Maths({}, {}, seconds=3)) as maths, ThreadPoolExecutor(3) as threads:
        statuses = [grade.status for grade in threads.map(maths.check, ["5"] * 12, responses)]
    assert statuses == ["incorrect"] * 3 + ["timed_out", "incorrect", "correct"] + ["incorrect"] * 6


def test_grades_agree_with_the_published_ones(maths, data):
    rows = [json.loads(line) for line in (data / "qwen_math_cot/math_cot_100.jsonl").read_text().splitlines()]
    cases = [(row["gt"], *pair) for row in rows for pair in zip(row["response"], row["score"], strict=True)]
    assert len(cases) == 800
    assert sum(maths.check(answer, response).correct == score for answer, response, score in cases) >= 799


def test_the_checker_and_the_help_do_not_load_jax():
    code = "import sys, stepwiser_jax.main, stepwiser_jax.tasks.verify; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
