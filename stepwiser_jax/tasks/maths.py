"""Maths problems, whose answers math-verify checks."""

import re
from fractions import Fraction
from typing import Any

from stepwiser_jax.method.verdicts import BOX, last_box
from stepwiser_jax.tasks.pool import WorkerPool
from stepwiser_jax.tasks.task import Grade, Problem, Split, Task

CHECK_SECONDS = 5.0

_PLAIN = re.compile(r"-?(\d{1,100}|[1-9]\d{0,2}(,\d{3}){1,30})(\.\d{0,100})?", re.ASCII)


class Maths(Task):
    identity: Any = {"maths": 2}  # noqa: RUF012
    """Raise it when any grade changes."""

    def __init__(
        self, splits: dict[Split, list[Problem]], dropped: dict[str, int], seconds: float = CHECK_SECONDS
    ) -> None:
        super().__init__(splits, dropped)
        self._pool = WorkerPool("stepwiser_jax.tasks.verify", seconds)

    def check(self, answer: str, response: str) -> Grade:
        """The last box counts. With no box, math-verify looks for the answer in the text."""
        box = last_box(response)
        given = box.content.strip() if box else None
        if given == "" or (not box and "\\boxed" in response):
            return Grade("no_answer")
        if given and (same := _same_number(answer, given)) is not None:
            return Grade("correct" if same else "incorrect", given)
        reply = self._pool.ask({"answer": answer, "text": given or response, "boxed": bool(given)})
        return Grade("timed_out", given) if reply is None else Grade(*reply)

    def same_answer(self, one: str, other: str) -> bool:
        return one == other or self.check(one, f"{BOX}{other}}}").correct

    def close(self) -> None:
        self._pool.close()


def _same_number(one: str, other: str) -> bool | None:
    """None unless both are plain numbers. Decimals that may differ only by rounding are left to math-verify too."""
    if not (_PLAIN.fullmatch(one) and _PLAIN.fullmatch(other)):
        return None
    gap = abs(Fraction(one.replace(",", "")) - Fraction(other.replace(",", "")))
    return None if 0 < gap < 1e-5 else gap == 0
