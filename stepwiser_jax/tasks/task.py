"""What a task is."""

import abc
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stepwiser_jax.runtime.hashing import fingerprint

Split = Literal["train", "validation", "test"]
Status = Literal["correct", "incorrect", "no_answer", "truncated", "timed_out"]


@dataclass(frozen=True)
class Problem:
    text: str
    answer: str
    solution: str | None = None
    """A worked solution to fine-tune on."""

    @property
    def id(self) -> str:
        return problem_id(self.text)


def problem_id(text: str) -> str:
    """The same for copies of a problem that differ only in white space or Unicode composition."""
    return fingerprint(re.sub(r"\s", "", unicodedata.normalize("NFC", text)))


class Grade(NamedTuple):
    status: Status
    extracted: str | None = None

    @property
    def correct(self) -> bool:
        return self.status == "correct"


class WorkedCheck(NamedTuple):
    """An example for the judge's warm start: a reply about the last of `steps`."""

    steps: Sequence[str]
    reply: str


class Task(abc.ABC):
    def __init__(self, splits: dict[Split, list[Problem]], dropped: dict[str, int] | None = None) -> None:
        self.splits = splits
        self.dropped = dropped or {}
        """How many problems were left out, by reason."""

    @abc.abstractmethod
    def check(self, answer: str, response: str) -> Grade:
        """Grades a finished response. Called from several threads."""

    def grade(self, answer: str, response: str, truncated: bool) -> Grade:
        return Grade("truncated") if truncated else self.check(answer, response)

    def first_error(self, problem: str, steps: Sequence[str]) -> int | None:
        """The index of the first wrong step, -1 if there is none, or None if the task can't tell."""
        return None

    def worked_checks(self, problem: Problem) -> list[WorkedCheck]:
        return []

    def close(self) -> None:  # noqa: B027 (most tasks hold nothing)
        """Frees what the checker holds."""
