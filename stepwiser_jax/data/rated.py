"""Reads labelled steps: PRM800K, Math-Shepherd and TRL's stepwise format, told apart by their fields."""

import re
from collections.abc import Iterator
from typing import Any

from stepwiser_jax.data.limits import STEPS
from stepwiser_jax.data.records import Record, clean
from stepwiser_jax.method.verdicts import Rating
from stepwiser_jax.tasks.rated import Rated

_PRM800K: dict[Any, Rating | None] = {-1: "negative", 0: "neutral", 1: "positive", None: None}
_WORDS: dict[str, Rating] = {
    **dict.fromkeys(("true", "1", "1.0", "+", "positive", "correct"), "positive"),
    **dict.fromkeys(("false", "0", "0.0", "-", "negative", "incorrect"), "negative"),
    "neutral": "neutral",
}
_MARK = "\u043a\u0438"
"""Ends each step of a Math-Shepherd `input`. Its `label` is the same text, with + or - for each mark."""


def read_rated(record: Record) -> list[Rated]:
    """The row's solution, then any other candidates for its steps. Empty if the row has nothing to learn from."""
    if "completions" in record.fields:
        found = [_stepwise(record)]
    elif isinstance(record.fields.get("label"), dict):
        try:
            found = list(_prm800k(record.pick("question"), record.pick("label")))
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise record.error(f"is not in PRM800K's format ({error!r})") from None
    elif {"input", "label"} <= record.fields.keys():
        found = [_math_shepherd(record)]
    else:
        raise record.error(
            "must have prompt, completions and labels (TRL), question and label (PRM800K), or input and label "
            f"(Math-Shepherd), but has {list(record.fields)}"
        )
    if any(len(rated.steps) > STEPS for rated in found):
        raise record.error(f"a solution may have at most {STEPS} steps")
    return [rated for rated in found if any(rated.ratings)]


def _stepwise(record: Record) -> Rated:
    steps, labels = record.value("completions"), record.value("labels")
    if not isinstance(steps, list) or not all(isinstance(step, str) for step in steps):
        raise record.error(f"completions must be a list of steps, each text, not {steps!r:.40}")
    if not isinstance(labels, list) or len(labels) != len(steps):
        raise record.error(
            f"labels must be a list with one for each of the {len(steps)} steps, not {labels!r:.40}"
        )
    words = [None if label is None else str(label).strip().lower() for label in labels]
    if odd := [word for word in words if word is not None and word not in _WORDS]:
        # Not -1: beside it, 0 could mean wrong or neutral.
        raise record.error(f'a label must be true, false, "neutral" or null, not {odd[0]:.40}')
    return Rated(
        record.text("prompt"), tuple(map(clean, steps)), tuple(_WORDS.get(word or "") for word in words)
    )


def _prm800k(question: dict[str, Any], label: dict[str, Any]) -> Iterator[Rated]:
    if label.get("finish_reason") == "bad_problem":
        return
    problem, generated = clean(question["problem"]), question.get("pre_generated_steps") or []
    steps: list[str] = []
    ratings: list[Rating | None] = []
    others = []
    for index, step in enumerate(label["steps"][: STEPS + 1]):
        candidates = [
            (clean(each["text"]), None if each.get("flagged") else _PRM800K[each["rating"]])
            for each in step["completions"] or []
        ]
        chosen, written = step["chosen_completion"], step["human_completion"]
        if chosen is None and written:  # A labeller writes a right step when all the candidates are wrong.
            chosen = len(candidates)
            candidates.append((clean(written["text"]), None if written.get("flagged") else "positive"))
        ends = chosen is None
        if ends:  # Phase 2 chooses nothing at the first error, which is the step that the model wrote.
            texts, own = (
                [text for text, _ in candidates],
                [clean(text) for text in generated[index : index + 1]],
            )
            chosen = texts.index(own[0]) if own and own[0] in texts else None
        taken = [] if chosen is None else [candidates.pop(chosen)]
        others += [
            Rated(problem, (*steps, text), (*[None] * len(steps), rating), whole=False)
            for text, rating in candidates
        ]
        steps += [text for text, _ in taken]
        ratings += [rating for _, rating in taken]
        if ends:
            break
    whole = "negative" in ratings or label.get("finish_reason", "solution") == "solution"
    yield from (Rated(problem, tuple(steps), tuple(ratings), whole), *others)


def _math_shepherd(record: Record) -> Rated:
    text, labelled = record.text("input"), record.text("label")
    *steps, rest = text.split(_MARK)
    signs, at = [], 0
    for step in steps:  # By place, for a step can hold a + or - of its own.
        signs.append(labelled[(at := at + len(step) + 1) - 1 : at])
    rebuilt = "".join(step + sign for step, sign in zip(steps, signs, strict=True))
    if not steps or rest.strip() or set(signs) - {"+", "-"} or rebuilt != labelled.rstrip():
        raise record.error(f"label must be the input with + or - in place of the {_MARK} that ends each step")
    # The last, since a problem may itself list numbered steps.
    problem, found, steps[0] = steps[0].rpartition("Step 1:")
    if not found:
        raise record.error("the input has no 'Step 1:' to mark where the problem ends")
    texts = (re.sub(r"^Step \d+:", "", step.strip()).strip() for step in steps)
    return Rated(problem.strip(), tuple(texts), tuple(_WORDS[sign] for sign in signs))
