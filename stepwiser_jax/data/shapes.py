"""Gives a row in any of the published shapes the fields that a plain one has."""

import re
from typing import Any

from stepwiser_jax.data.answers import number_text
from stepwiser_jax.data.chats import read_chat
from stepwiser_jax.data.choices import with_options
from stepwiser_jax.data.fields import ANSWER, CHAT, PROBLEM
from stepwiser_jax.data.records import Record
from stepwiser_jax.method.verdicts import last_box

MASK = re.compile(r"\b(?:number|N_(?=\d\d))(\d\d?)\b")
"""Stands for a number in MAWPS and its kin."""


def flatten(record: Record) -> Record:
    """Its problem then holds all that a model must be shown."""
    for step in _unnested, _with_context, _with_numbers, with_options:
        if found := step(record):
            record = Record(record.fields | found, record.place)
    return record


def _unnested(record: Record) -> dict[str, Any]:
    """Of verl, PRM800K, ProcessBench and chats."""
    fields = record.fields
    found: dict[str, Any] = {}
    if (
        isinstance(reward := record.value("reward_model"), dict)
        and "ground_truth" in reward
        and not record.has(ANSWER)
    ):
        found = {"answer": reward["ground_truth"]}
    if isinstance(question := fields.get("question"), dict) and "problem" in question:
        found = {"problem": question["problem"], "answer": question.get("ground_truth_answer")}
    elif (
        "final_answer_correct" in fields
        and isinstance(steps := record.value("steps"), list)
        and not record.has(ANSWER)
    ):
        solution = "\n\n".join(map(str, steps))
        box = last_box(solution) if record.value("final_answer_correct") is True else None
        found = {"answer": box and box.content, "solution": solution if record.value("label") == -1 else None}
    elif not fields.keys() & set(PROBLEM.usual) and (name := record.name_of(CHAT)):
        found |= _from_chat(record, record.value(name))
    elif (record.listed("prompt") or record.listed("problem")) and (
        turns := record.listed(record.need(PROBLEM))
    ):
        return found | _from_chat(record, turns)
    return {name: value for name, value in found.items() if name not in fields}


def _from_chat(record: Record, turns: Any) -> dict[str, Any]:
    chat = read_chat(record, turns)
    reply = {} if chat.reply is None or "solution" in record.fields else {"solution": chat.reply}
    return {"problem": chat.question} | reply | ({"several_turns": True} if chat.several_turns else {})


def _with_context(record: Record) -> dict[str, Any]:
    """What a `question` is about may stand apart, as in SVAMP, OlympiadBench and AGIEval."""
    if "problem" in record.fields or not isinstance(record.fields.get("question"), str):
        return {}
    for name, gap in ("body", " "), ("context", "\n\n"), ("passage", "\n\n"):
        if isinstance(record.fields.get(name), str) and (context := record.text(name).strip()):
            question = record.text("question").strip()
            return {
                "problem": question
                if question.startswith(context) or not question
                else context + gap + question
            }
    return {}


def _with_numbers(record: Record) -> dict[str, Any]:
    if not (listed := record.fields.get("numbers")) or not isinstance(listed, str | list | int | float):
        return {}
    if not (name := record.name_of(PROBLEM)) or not isinstance(record.fields[name], str):
        return {}
    numbers = re.findall(r"-?\d*\.?\d+(?:[eE][+-]?\d{1,3})?", str(listed))

    def filled(mask: re.Match[str]) -> str:
        return number_text(numbers[at]) if (at := int(mask[1])) < len(numbers) else mask[0]

    return {name: MASK.sub(filled, record.text(name))}
