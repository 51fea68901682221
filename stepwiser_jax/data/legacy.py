"""Reads problems exactly as the first release did, for the runs that it began. Their fingerprints rest on this."""

import re
from collections.abc import Iterator
from decimal import Decimal

from stepwiser_jax.data.answers import only_box
from stepwiser_jax.data.problems import Posed, with_answer
from stepwiser_jax.data.records import Record, clean, read_rows
from stepwiser_jax.data.sources import find_files, read_splits, split_of
from stepwiser_jax.tasks.task import Problem


def read_as_first_released(source: str) -> Iterator[Posed]:
    if source.startswith("tfds:"):
        return (Posed(split, _problem(record)) for split, record in read_splits(source))
    files = find_files(source)
    files = [file for file in files if len(files) == 1 or file.suffix in (".jsonl", ".json", ".parquet")]
    return (
        Posed(split_of([file.stem] if len(files) > 1 else []), _problem(Record(row, place)))
        for file in files
        for place, row in read_rows(file)
    )


def _problem(record: Record) -> Problem:
    answer = record.pick("answer", "final_answer", "solution")
    solution = record.text("solution") if record.fields.get("solution") is not None else None
    if isinstance(answer, str) and "####" in answer and answer != solution:
        worked, _, answer = clean(answer).rpartition("####")
        solution, answer = re.sub("<<.*?>>", "", worked).strip(), answer.replace(",", "")
    elif not record.fields.keys() & {"answer", "final_answer"}:
        answer = only_box(solution or "")
    if isinstance(answer, float):
        answer = f"{Decimal(repr(answer)):f}" if abs(answer) < float("inf") else None
    return with_answer(
        record.text("problem", "question"), "" if answer is None else clean(str(answer)).strip(), solution
    )
