"""Maths problems, whose answers math-verify checks."""

import re
from fractions import Fraction

from stepwiser_jax.method.verdicts import last_box
from stepwiser_jax.tasks.pool import WorkerPool
from stepwiser_jax.tasks.task import Grade, Problem, Split, Task

_INTEGER = re.compile(r"-?\d{1,100}(\.0*)?", re.ASCII)


class Maths(Task):
    def __init__(self, splits: dict[Split, list[Problem]], dropped: dict[str, int], seconds: float) -> None:
        super().__init__(splits, dropped)
        self._pool = WorkerPool("stepwiser_jax.tasks.verify", seconds)

    def check(self, answer: str, response: str) -> Grade:
        """The last box counts. With no box, math-verify looks for the answer in the text."""
        box = last_box(response)
        given = box.content.strip() if box else None
        if given == "" or (not box and "\\boxed" in response):
            return Grade("no_answer")
        if given and _INTEGER.fullmatch(given) and _INTEGER.fullmatch(answer):
            return Grade("correct" if Fraction(given) == Fraction(answer) else "incorrect", given)
        reply = self._pool.ask({"answer": answer, "text": given or response, "boxed": bool(given)})
        return Grade("timed_out", given) if reply is None else Grade(*reply)

    def close(self) -> None:
        self._pool.close()
