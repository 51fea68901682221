"""Finds the answer that a response states."""

import re
from collections.abc import Iterator

from stepwiser_jax.method.verdicts import last_box

LONGEST = 2000
"""Characters of an answer that is read as more than text. It bounds the time that patterns take."""

_THINKING = re.compile(r"<(think(?:ing)?)>.*?(?:</\1>|\Z)", re.S)
_BARE_BOX = re.compile(r"\\boxed(?: ?(-?\d+(?:\.\d+)?)| (\\?[A-Za-z]+)\b(?=\s?(?:\$|\\[)\]]|\.?$)))")
_EMPTY_BOX = re.compile(r"\\boxed\s*+\{[\s.]*+\}")
_MARKUP = re.compile(r"\\(?:text\w*|mathrm|[,;:! ()\[\]])|[\s${}*]")
_BETWEEN_BOXES = re.compile(r"(?:[,;]|and|or|\\q?quad)+(?:\\?[A-Za-z]{1,7}(?:_\w+)?=)?")
_STATEMENT = re.compile(
    r"\b(?i:answers?(?: to [^.\n:]{1,60}?)?[* ]{0,3}(?:(?:is|are|w(?:ill|ould) be)\b[* ]{0,3}:?|[:=])"
    r"|final answers?[* ]{0,3}$)(?:\*\*(?=\s))?"
    r"|答案[是为:：]+"  # noqa: RUF001
    r"|(?:(?<!#)####(?! *(?:#|Step|\d+[.)] ))|^A:)(?=.{1,1000}\s*+\Z)",
    re.M,
)
_REMARK = re.compile(r"(?:in)?(?:correct|consistent|valid)|right|wrong|reasonable|as follows|not\b.*", re.I)
_SPAN = r"\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)|(?<![\\\w])\$(?!\d[\d,.]* [a-z]{2})[^$\n]+\$(?!\d)"
_SENTENCE = re.compile(
    rf"(?:{_SPAN}|[ap]\.m\.|\bsq\.|\.\.\.|(?<=\b[A-E])\. (?=[\d$\\])|[^\n.!?。]|[.?](?=[^\s*])|(?<![a-z])!)+",
    re.S,
)
_ARITHMETIC = r"\b(?:plus|minus|negative|root of|and a half|(?<=\d )(?:times|over|to|divided by)(?= -?\d))\b"
_TOKEN = re.compile(rf"{_SPAN}|({_ARITHMETIC})|\\text\{{[^{{}}]*\}}|[^\s,;]+(?:,\d[^\s,;]*)*|[,;]", re.S)
_WORD = re.compile(r"[(\"']?(?:[^\W\d_]{2,}|a|I|[ap]\.m|[^\W\d_]+(?:['&-][^\W\d_]{2,}|'\w)+)[.:)\"']*")
_BOLD = re.compile(r"(?<![\w)])\*\*(?=\S)([^*]+)\*\*")
_MATHS = re.compile(r"[\d\\$=+^<>π∞¼-¾]")
_VERBS = {"is", "are", "be", "was", "were", "equals"}
_CLAUSES = {"because", "since", "which", "that", "as", "so", "thus", "hence", "therefore", "when", "if"}
_CLAUSES |= {"for", "in", "to", "after", "with"}


def without_thinking(response: str) -> str:
    """The opening tag may be missing, as chat templates put it in the prompt."""
    return _THINKING.sub("", response).rpartition("</think>")[2]


def final_answer(response: str) -> str | None:
    """What a finished response states outside its thinking: in answer tags, its last box, or a statement such as
    "The answer is 7". None if it states nothing, or its last box is never closed."""
    text = without_thinking(response).replace("\\fbox", "\\boxed")
    text = _EMPTY_BOX.sub("", _BARE_BOX.sub(r"\\boxed{\1\2}", text))
    before, closed, after = text.rpartition("</answer>")
    if closed and "\\boxed" not in after and (tagged := before.rpartition("<answer>")[2].strip()):
        return _stated(tagged) or (None if "\\boxed" in tagged else _value(tagged[:LONGEST]) or None)
    return _stated(text)


def implied_answer(response: str) -> str | None:
    """The value that a response with no box ends on, such as the 60 of "So the area is 60."."""
    if "\\boxed" in (text := without_thinking(response)[-LONGEST:]):
        return None
    for sentence in [*_sentences(text)][:-3:-1]:
        if _MATHS.search(sentence) or _BOLD.search(sentence):
            return _value(sentence, stated=False)
    return None


def _stated(text: str) -> str | None:
    if re.search(r"\\boxed\s*+(\{|\Z)", text):
        return _boxes(text)
    for mark in [*_STATEMENT.finditer(text)][:-9:-1]:
        sentences = _sentences(text[mark.end() :][:LONGEST])
        if (sentence := next(sentences, "")) and not _REMARK.fullmatch(sentence.rstrip(":")):
            return _value(f"{sentence} {next(sentences, '')}" if sentence.endswith(":") else sentence) or None
    return None


def _boxes(text: str) -> str | None:
    """The last box, with those that only a comma, "and" or "or" parts from it."""
    if text.rstrip().endswith("\\boxed") or not (box := last_box(text)):
        return None
    found = [box.content.strip()]
    while earlier := last_box(text, box.start):
        end = text.index("{", earlier.start) + len(earlier.content) + 2
        if not _BETWEEN_BOXES.fullmatch(_MARKUP.sub("", text[end : box.start])):
            break
        found.append((box := earlier).content.strip())
    return ", ".join(dict.fromkeys(reversed(found)))


def _sentences(text: str) -> Iterator[str]:
    return (each.strip() for each in _SENTENCE.findall(text) if each.strip(" \t\r*-#:"))


def _value(sentence: str, stated: bool = True) -> str:
    """The value that a sentence gives, with its unit. A sentence that has none, or denies it, is kept whole."""
    bold = [*_BOLD.finditer(sentence)]
    if len(bold) == 1 and not re.search(r"(?i)answer|step|:$|:\*\*|\b(not|than|or)\b", sentence):
        if not _MATHS.search(rest := sentence[bold[0].start() :]):
            return bold[0][1]
        if _MATHS.search(bold[0][1]) and not re.search(r"[\d$)](,| and) $", sentence[: bold[0].start()]):
            sentence, stated = rest, True
    sentence = re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(-])|`", "", sentence).strip()
    if not _MATHS.search(sentence):
        return re.sub(r"^(\(?[A-E]\)?),? (because|since)\b.*", r"\1", sentence)
    tokens = [*_TOKEN.finditer(sentence)]
    words = [token[0].lower().rstrip(":") for token in tokens]
    kinds = "".join(map(_kind, tokens))
    # Values that only commas, "and" or "or" part, each with a word for its unit at most.
    groups = [each.span() for each in re.finditer(r"v+(?:w?,+v+)*", kinds)]
    if not groups or (stated and kinds in ("wv", "wv,v")):  # A date, say.
        return sentence

    def rank(group: tuple[int, int]) -> tuple[bool, ...]:
        before = words[max(group[0] - 2, 0) : group[0]]
        return stated and not before, bool(_VERBS & {*before}), not kinds[: group[0]].endswith("c")

    start, end = max(reversed(groups), key=rank)
    if re.search(r"not\b|n't|\bthan\b", " ".join(words[max(start - 2, 0) : start])):
        return sentence
    while end < len(words) and (kinds[end] == "w" or words[end] == "or"):
        end += 1
    return sentence[tokens[start].start() : tokens[end - 1].end()]


def _kind(token: re.Match[str]) -> str:
    """A comma or the like, the start of a clause, another word, or a value."""
    if token[0] in (",", ";", "and", "or"):
        return ","
    if token[1]:
        return "v"
    return "c" if token[0].lower() in _CLAUSES else "w" if _WORD.fullmatch(token[0]) else "v"
