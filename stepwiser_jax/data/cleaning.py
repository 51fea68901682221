"""Drops the problems that can't be labelled or must not be trained on, and says why."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepwiser_jax.data.overlap import ProblemSet
from stepwiser_jax.data.problems import Entry
from stepwiser_jax.tasks.references import usable_reference
from stepwiser_jax.tasks.task import HELD_OUT_FIRST, Split

_PROOF = re.compile(r"(?:^|[.:,;]\s{1,9})(prove|show that)\b", re.I)
_LETTER = re.compile(r"[A-E]|\([A-E]\).*|[A-E][.:)](?!\d).*", re.S)
_OPTION = re.compile(r"\b[ABC]\b")
_MARKUP = re.compile(r"\\(text|math)(bf|rm|it)?|[\s{}$]")


HeldOut = tuple[Split, ProblemSet]
"""Problems that no less held-out split may pose. A benchmark's count as test problems."""


def held_out(entries: Iterable[Entry], exact: bool = False) -> list[HeldOut]:
    """With `exact`, only copies of the validation and test problems will be found, and not texts that hold one."""
    groups = defaultdict(list)
    for each in entries:
        if each.split != "train":
            groups[each.split, each.problem.subset].append(each.problem.text)
    return [(split, ProblemSet.of(group, exact)) for (split, _), group in groups.items()]


@dataclass
class Cleaner:
    held_out: Sequence[HeldOut] = ()
    needs_answers: bool = True
    maths: bool = False
    """Whether to drop what the maths checker can't grade."""
    counts: Counter[str] = field(default_factory=Counter)
    _seen: dict[Split, set[str]] = field(default_factory=lambda: defaultdict(set))

    def drop(self, entry: Entry) -> dict[str, Any] | None:
        """A description of the row, with the reason, if it is to be dropped."""
        if not (reason := self._fault(entry) or self._repeat(entry)):
            return None
        self.counts[reason] += 1
        return {
            "id": entry.id,
            "reason": reason,
            "place": entry.place,
            "problem": entry.problem.text,
            "answer": entry.problem.answer,
        }

    def _fault(self, entry: Entry) -> str | None:
        text, answer = entry.problem.text, entry.problem.answer
        if not text or entry.fault:
            return entry.fault or "no_problem"
        if self.needs_answers and re.sub(r"\\text|[\s{}]", "", answer).lower() in ("", "proof"):
            return "no_answer"
        if not self.maths:
            return None
        if not usable_reference(answer):
            return "unverifiable"
        if entry.inferred and _PROOF.search(text):
            return "proof"
        if (
            entry.inferred
            and _LETTER.fullmatch(_MARKUP.sub("", answer))
            and len({*_OPTION.findall(text)}) == 3
        ):
            return "multiple_choice"
        return None

    def _repeat(self, entry: Entry) -> str | None:
        stricter = HELD_OUT_FIRST[: HELD_OUT_FIRST.index(entry.split)]
        if any(entry.problem.text in problems for split, problems in self.held_out if split in stricter):
            return "in_test_set"
        if (key := entry.problem.id) in self._seen[entry.split]:
            return "duplicate"
        self._seen[entry.split].add(key)
        return None
