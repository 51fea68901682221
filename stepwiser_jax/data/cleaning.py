"""Drops the problems that can't be labelled or must not be trained on, and says why."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepwiser_jax.data.answers import MANGLED
from stepwiser_jax.data.overlap import ProblemSet
from stepwiser_jax.data.problems import Posed
from stepwiser_jax.method.verdicts import BOX, last_box
from stepwiser_jax.tasks.task import HELD_OUT_FIRST, Split

_LONGEST_ANSWER = 1000
_MOST_WORDS = 4
_PLACEHOLDER = re.compile(
    r"notfound|n/a|nan|null|#[a-z/0]+[!?]?|\d\d?-(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
)
"""What data sets put for no answer, and what spreadsheets make of errors and of fractions such as 1/2."""
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}\b(?=\s+[^\W\d_]|[,.}]|$)")
_PROOF = re.compile(r"(?:^|[.:,;]\s{1,9})(prove|show that)\b", re.I)
_LETTER = re.compile(r"[A-E]|\([A-E]\).*|[A-E][.:)](?!\d).*", re.S)
_OPTION = re.compile(r"\b[ABC]\b")
_MARKUP = re.compile(r"\\(text|math)(bf|rm|it)?|[\s{}$]")


HeldOut = tuple[Split, ProblemSet]
"""Problems that no less held-out split may pose. A benchmark's count as test problems."""


def held_out(posed: Iterable[Posed], exact: bool = False) -> list[HeldOut]:
    """With `exact`, only copies of the validation and test problems will be found, and not texts that hold one."""
    groups = defaultdict(list)
    for each in posed:
        if each.split != "train":
            groups[each.split, each.problem.subset].append(each.problem.id if exact else each.problem.text)
    return [
        (split, ProblemSet(ids=group) if exact else ProblemSet(group)) for (split, _), group in groups.items()
    ]


@dataclass
class Cleaner:
    held_out: Sequence[HeldOut] = ()
    needs_answers: bool = True
    maths: bool = False
    """Whether to drop what the maths checker can't grade."""
    counts: Counter[str] = field(default_factory=Counter)
    _seen: dict[Split, set[str]] = field(default_factory=lambda: defaultdict(set))

    def drop(self, posed: Posed) -> dict[str, Any] | None:
        """A description of the row, with the reason, if it is to be dropped."""
        if not (reason := self._fault(posed) or self._repeat(posed)):
            return None
        self.counts[reason] += 1
        return {
            "id": posed.id,
            "reason": reason,
            "place": posed.place,
            "problem": posed.problem.text,
            "answer": posed.problem.answer,
        }

    def _fault(self, posed: Posed) -> str | None:
        text, answer = posed.problem.text, posed.problem.answer
        if not text or posed.several_turns:
            return "several_turns" if text else "no_problem"
        if self.needs_answers and re.sub(r"\\text|[\s{}]", "", answer).lower() in ("", "proof"):
            return "no_answer"
        if not self.maths:
            return None
        if not verifiable(answer):
            return "unverifiable"
        if posed.inferred and _PROOF.search(text):
            return "proof"
        if (
            posed.inferred
            and _LETTER.fullmatch(_MARKUP.sub("", answer))
            and len({*_OPTION.findall(text)}) == 3
        ):
            return "multiple_choice"
        return None

    def _repeat(self, posed: Posed) -> str | None:
        stricter = HELD_OUT_FIRST[: HELD_OUT_FIRST.index(posed.split)]
        if any(posed.problem.text in problems for split, problems in self.held_out if split in stricter):
            return "in_test_set"
        if (key := posed.problem.id) in self._seen[posed.split]:
            return "duplicate"
        self._seen[posed.split].add(key)
        return None


def verifiable(answer: str) -> bool:
    """Whether a response could match it by more than luck.

    A rule, and not a call of the checker, whose time-outs would give each host and restart other problems.
    """
    if answer.isdecimal():
        return len(answer) <= _LONGEST_ANSWER
    if len(answer) > _LONGEST_ANSWER or MANGLED in answer or _PLACEHOLDER.fullmatch(answer.lower()):
        return False
    box = last_box(f"{BOX}{answer}}}")
    return box is not None and box.content == answer and len(_WORD.findall(answer)) <= _MOST_WORDS
