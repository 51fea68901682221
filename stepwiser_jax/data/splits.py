"""Tells a split from the words that people mark it with, in a path or in a row."""

import functools
import re
from collections.abc import Sequence

from etils import epath

from stepwiser_jax.data.fields import SPLIT
from stepwiser_jax.data.records import Record, stem_of
from stepwiser_jax.tasks.task import HELD_OUT_FIRST, Split

_SET = "(s|ing|set|sets|data|split)?"
_MARKS: list[tuple[Split, str]] = [
    ("test", rf"\b(test|eval|evaluation|h[eo]ld ?out){_SET}\b"),
    ("validation", rf"\b(val|valid|validate|validation|dev|devel|development){_SET}\b"),
    ("train", r"\btrain"),
    # Inside a longer word, as in `mathtest`, but not in `contest` or `retrieval`.
    ("test", r"(?<!con)(?<!la)(?<!grea)(?<!shor)(?<!fas)(?<!pro)test|(?<!i)eval|h[eo]ldout|bench|unseen"),
    ("validation", r"validation|dev\b"),
]
"""The first that matches decides."""


def splits_of_files(files: Sequence[epath.Path]) -> dict[epath.Path, Split]:
    """By what differs in their paths. A file on its own is training data."""
    if len(files) == 1:
        return {files[0]: "train"}
    shared = next(
        (
            at
            for at, names in enumerate(zip(*(file.parts for file in files), strict=False))
            if len(set(names)) > 1
        )
    )
    words = {file: _words(" ".join([*file.parts[shared:-1], stem_of(file)])) for file in files}
    # Beside `math_eval_test`, `math_eval_train` is for training.
    has_train = any("train" in each for each in words.values())
    common = set.intersection(*map(set, words.values())) - {"train"} if has_train else set()
    return {file: _marked(" ".join(word for word in words[file] if word not in common)) for file in files}


def split_of_row(record: Record, of_file: Split) -> Split:
    """The most held-out of its file's and its own, which verl's files keep in `extra_info`."""
    extra = record.fields.get("extra_info")
    marks = [*map(record.fields.get, SPLIT), extra.get("split") if isinstance(extra, dict) else None]
    own = (_marked(" ".join(_words(mark[:100]))) for mark in marks if isinstance(mark, str))
    return min((of_file, *own), key=HELD_OUT_FIRST.index) if any(marks) else of_file


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower())


@functools.lru_cache(256)
def _marked(words: str) -> Split:
    return next((split for split, mark in _MARKS if re.search(mark, words)), "train")
