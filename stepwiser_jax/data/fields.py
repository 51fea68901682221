"""The names under which files hold each thing."""

import functools
import re
from typing import NamedTuple


class Field(NamedTuple):
    usual: tuple[str, ...]
    """The first of these that a row has is taken."""
    others: tuple[str, ...] = ()
    """With none of the usual ones, a row must have exactly one of these."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.usual + self.others


ID = Field(("id", "unique_id", "idx"))
PROBLEM = Field(
    ("problem", "question"), ("prompt", "query", "instruction", "input", "problem_text", "question_text")
)
ANSWER = Field(
    ("answer", "final_answer"),
    ("ground_truth", "gt", "gold", "target", "expected_answer", "reference", "correct_answer"),
)
SOLUTION = Field(("solution",), ("response", "completion", "output", "generation"))
_WRITTEN = ("response", "completion", "output", "generation", "prediction")
RESPONSE = Field(
    ("response", "responses"),
    (
        *(name + plural for name in _WRITTEN[1:] for plural in ("", "s")),
        *(
            f"{writer}_{name}{plural}"
            for writer in ("model", "generated", "predicted", "llm")
            for name in (*_WRITTEN, "solution", "text")
            for plural in ("", "s")
        ),
    ),
)
CHAT = Field(("messages", "conversations"))
OPTIONS = ("choices", "options", "answer_choices")
OPTION_COLUMNS = [[prefix + letter for letter in "abcdefghij"] for prefix in ("", "option_", "choice_")]
CHOSEN = ("answer_key", "answer_index", "answer_idx", "correct", "correct_option", "label")
"""Beside options, these too may hold the answer."""
SPLIT = ("split", "data_split", "dataset_split", "partition", "set")
CUT_OFF = ("truncated", "finish_reason", "finish_reasons", "stop_reason")

KNOWN = {
    *(name for field in (ID, PROBLEM, ANSWER, SOLUTION, RESPONSE, CHAT) for name in field.names),
    *OPTIONS,
    *(name for names in OPTION_COLUMNS for name in names),
    *CHOSEN,
    *SPLIT,
    *CUT_OFF,
    *(
        "body",
        "context",
        "passage",
        "numbers",
        "reward_model",
        "steps",
        "labels",
        "subset",
        "final_answer_correct",
    ),
    *("first_error", "step_scores", "status"),
}


@functools.lru_cache(4096)
def plain_name(column: str) -> str:
    """`Final Answer`, `finalAnswer` and `final-answer` are all `final_answer`."""
    return re.sub(r"[\s_-]+", "_", re.sub("(?<=[a-z])(?=[A-Z])", "_", column.strip())).lower()
