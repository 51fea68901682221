"""Finds a test set's problems in other texts, where an instruction may stand before or after them."""

import bisect
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from os import path

from stepwiser_jax.tasks.task import problem_id

_LONG = 20
"""A problem of this many characters, spaces aside, is looked for anywhere in a text."""
_SHORT = 10
"""One of this many that has a digit is looked for among its sentences. Any other must be the whole text."""
_STRIDE = 8
"""A text is probed this often, for a piece that starts within as many characters of a problem's start."""
_PIECE = _LONG - _STRIDE + 1
_SENTENCE_END = re.compile(r"\n|(?<=[.?!:])\s")
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")
_ARITHMETIC = "0123456789+-*/^="


class ProblemSet:
    """`text in problems` if the text holds one of them, whatever its case and spacing.

    The time that takes is linear in the text, and logarithmic in the number of problems.
    """

    def __init__(self, texts: Iterable[str] = (), ids: Iterable[str] = ()) -> None:
        """`ids` are of more problems, whose texts are unknown. Only their exact copies are found."""
        self._exact = set(ids)
        self._ids: dict[str, set[str]] = defaultdict(set)
        texts = sorted(set(texts))
        for text, bare in zip(texts, _without_instruction(texts), strict=True):
            for form in filter(None, {_squeeze(text), _squeeze(bare)}):
                self._ids[form].add(problem_id(text))
        self._long = sorted(form for form in self._ids if len(form) >= _LONG)
        self._short = {form for form in self._ids if _SHORT <= len(form) < _LONG and re.search(r"\d", form)}
        self._openings = {form[:_LONG] for form in self._long}
        self._pieces = {each[at : at + _PIECE] for each in self._openings for at in range(_STRIDE)}
        self._longest = max(map(len, self._long), default=0)

    @classmethod
    def of(cls, texts: Iterable[str], exact: bool) -> "ProblemSet":
        return cls(ids=map(problem_id, texts)) if exact else cls(texts)

    def __contains__(self, text: str) -> bool:
        return any(self._within(text))

    def found_in(self, texts: Iterable[str]) -> set[str]:
        """The ids of its problems that any of `texts` holds."""
        return {key for text in texts for key in self._within(text)}

    def _within(self, text: str) -> Iterator[str]:
        if self._exact and (key := problem_id(text)) in self._exact:
            yield key
        if not self._ids:
            return
        whole, sentences = _forms(text)
        forms = {whole, *self._long_ones(whole), *(self._short & sentences)}
        yield from (key for form in forms for key in self._ids.get(form, ()))

    def _long_ones(self, text: str) -> Iterator[str]:
        probes = [at for at in range(0, len(text), _STRIDE) if text[at : at + _PIECE] in self._pieces]
        starts = (start for at in probes for start in range(max(0, at - _STRIDE + 1), at + 1))
        for start in (start for start in starts if text[start : start + _LONG] in self._openings):
            rest = text[start : start + self._longest]
            # Whatever opens `rest` also opens the problem that sorts just before it.
            while len(rest) >= _LONG and (place := bisect.bisect(self._long, rest)):
                if not rest.startswith(form := self._long[place - 1]):
                    rest = _shared_start([rest, form])
                    continue
                end, rest = start + len(form), form[:-1]
                if not _goes_on(form[0], text[start - 1 : start]) and not _goes_on(
                    form[-1], text[end : end + 1]
                ):
                    yield form


def _shared_start(texts: list[str]) -> str:
    return path.commonprefix(texts)  # noqa: RUF071


def _goes_on(edge: str, neighbour: str) -> bool:
    """`… is 12` is another problem than `… is 123` or `… is 12 + 5`."""
    return edge.isdigit() and neighbour != "" and neighbour in _ARITHMETIC


@functools.lru_cache(1)  # Several sets are asked about a text in turn.
def _forms(text: str) -> tuple[str, set[str]]:
    return _squeeze(text), set(map(_squeeze, _SENTENCE_END.split(text)))


def _squeeze(text: str) -> str:
    plain = text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    return "".join(plain.casefold().split())


def _without_instruction(texts: list[str]) -> list[str]:
    """Less the sentences that all of them open with, and those that all end with."""
    if len(texts) < 2:
        return texts
    opening, ending = _shared_start(texts), _shared_start([text[::-1] for text in texts])[::-1]
    head = max((match.end() for match in _SENTENCE_END.finditer(opening)), default=0)
    tail = len(ending) - space.start() if (space := re.search(r"\n|\s(?=[A-Z]\w*\W+\w+\W+\w)", ending)) else 0
    return [text[head : len(text) - tail] for text in texts]
