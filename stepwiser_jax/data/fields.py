"""The names under which files hold each thing."""

import functools
import re
from typing import NamedTuple


class Field(NamedTuple):
    usual: tuple[str, ...]
    """The first of these that a row has is taken."""
    others: tuple[str, ...] = ()
    """With none of the usual ones, a row must have exactly one of these."""


ID = Field(("id", "unique_id", "idx"))
PROBLEM = Field(
    ("problem", "question"), ("prompt", "query", "instruction", "input", "problem_text", "question_text")
)
ANSWER = Field(
    ("answer", "final_answer"),
    ("ground_truth", "gt", "gold", "target", "expected_answer", "reference", "correct_answer"),
)
SOLUTION = Field(("solution",), ("response", "completion", "output", "generation"))
RESPONSE = Field(("response",), ("completion", "output", "generation", "prediction", "solution"))
CHAT = Field(("messages", "conversations"))

KNOWN = {
    *(
        name
        for field in (ID, PROBLEM, ANSWER, SOLUTION, RESPONSE, CHAT)
        for name in (*field.usual, *field.others)
    ),
    *(
        "body",
        "steps",
        "label",
        "subset",
        "final_answer_correct",
        "first_error",
        "step_scores",
        "completions",
        "labels",
    ),
    *("truncated", "finish_reason", "status"),
}


@functools.lru_cache(4096)
def plain_name(column: str) -> str:
    """`Final Answer`, `finalAnswer` and `final-answer` are all `final_answer`."""
    return re.sub(r"[\s_-]+", "_", re.sub("(?<=[a-z])(?=[A-Z])", "_", column.strip())).lower()
