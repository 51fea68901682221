import json

import pytest

from stepwiser_jax.tasks.references import usable_reference

COLUMN = "\\begin{bmatrix}2\\\\5\\end{bmatrix}"


@pytest.mark.parametrize(
    "answer",
    [
        *[
            "0",
            "None",
            "Na",
            "7.1e-12",
            "14 (pencils)",
            "3 (cups of brown sugar a day)",
            "\\text{no real roots}",
        ],
        ", ".join([COLUMN] * 4),
        "1 \\text{ or } 2 \\text{ or } 3 \\text{ or } 5 \\text{ or } 8 \\text{ or } 13",
        "acorn birch cedar elm isn't of pine",
        "\\text{Uma, Ben, Zoe, Ada, Kim}",
    ],
)
def test_usable(answer):
    assert usable_reference(answer)


@pytest.mark.parametrize(
    "answer",
    [
        *["", " ", "#N/A", "#DIV/0!", "#VALUE!", "NaN", "NA", "\\text{N/A}", "-", "?", "Proof", "03-Apr"],
        *["\\sqrt{2", "\brac{1}{2}", "9" * 1001, "See the solution", "因为两条直线平行所以方程组没有解"],
        "The series diverges since its terms do not shrink.",
        "\\text{all functions that are odd and bounded}",
    ],
)
def test_unusable(answer):
    assert not usable_reference(answer)


def test_published_references_are_usable(data):
    for name, field in ("bigbench_mistake/word_sorting.jsonl", "target"), ("math500/test.jsonl", "answer"):
        answers = [json.loads(line)[field] for line in (data / name).read_text().split("\n") if line]
        assert [answer for answer in answers if not usable_reference(answer)] == []
