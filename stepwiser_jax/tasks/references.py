"""Tells the reference answers that can be graded against from those that can't."""

import re

from stepwiser_jax.method.verdicts import BOX, last_box

_LONGEST = 1000
_MOST_WORDS = 4
_PLACEHOLDER = re.compile(
    r"|proof|not ?found|n/a|<na>|(?-i:NA)|nan|null|tbd|todo|[-\u2013\u2014?.]+|#[a-z/0_]+[!?]?|#+|err:\d+"
    r"|see (the )?(above|below|solution|proof)|\d\d?-(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)",
    re.I,
)
"""What data sets put for no answer, and what spreadsheets make of errors and of fractions such as 1/2."""
_MARKUP = re.compile(r"\\(begin|end)\{\w+\*?\}(\{[clr|]+\})?|\\[A-Za-z]+|\b(and|or)\b|(?<=\d) \([a-z ]+\)$")
_WORD = re.compile(r"[\u4e00-\u9fff]{2}|(?<!\w)[^\W\d_]{2,}\b(?=\s+[^\W\d_]|\s*[,.}]|$)")
_NAMES = re.compile(r"[A-Za-z]+(, *[A-Za-z]+)+")


def usable_reference(answer: str) -> bool:
    """Whether a response could match it by more than luck: it is no placeholder, broken LaTeX or prose.

    A rule, and not a call of the checker, whose time-outs would give each host and restart other problems.
    """
    if len(answer) > _LONGEST or "\b" in answer:  # A backspace stands for a command that JSON mangled.
        return False
    if answer.isdecimal():
        return True
    bare = re.sub(r"\\text\w*|[{}$]", "", answer).strip()
    box = last_box(f"{BOX}{answer}}}")
    if _PLACEHOLDER.fullmatch(bare) or not box or box.content != answer:
        return False
    return len(_WORD.findall(_MARKUP.sub(" ", answer))) <= _MOST_WORDS or _is_word_list(bare)


def _is_word_list(text: str) -> bool:
    initials = [word[0] for word in text.lower().split()]
    in_order = len(initials) > _MOST_WORDS and sorted(initials) in (initials, initials[::-1])
    return in_order or bool(_NAMES.fullmatch(text))
