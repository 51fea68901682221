"""Chunks of reasoning: cutting text into them by rule, tagging them, and finding them in sampled tokens."""

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

OPEN, CLOSE = "<chunk>", "</chunk>"

_TAG = re.compile(f"{OPEN}|{CLOSE}".encode())
_BLANK_LINE = r"\n[^\S\n]*\n\s*"
_BLOCK_EDGE = re.compile(r"\\\\|\\\$|```|\$\$|\\\[|\\\]|\\begin\{[\w*]+\}|\\end\{[\w*]+\}")
_OPENERS = ("```", "$$", "\\[", "\\begin")
_OPENS_FORMULA = re.compile(r"\$\$|\\\[|\\begin\{|```|\$[^$]*\$[.,]?$")
_CLOSES_FORMULA = re.compile(r"(\$\$|\\\]|\\end\{[\w*]+\})[.,]?$")
_LEADS_ON = re.compile(r"([:,=]\**$)|^(#+ .*|\*\*[^*]*\*\*|\d+[.)] \*\*[^*]*\*\*)$")
_FILLER = re.compile(
    r"(?:\s|[-*_=\u2014\u2500]{3}[-*_=\u2014\u2500]*+|(?:[-*_] ){2,}+[-*_]|</?think(?:ing)?>)*+"
)
"""Rules and think tags, which say nothing to judge."""
_NUMBERED = re.compile(r"[#* ]*step ?\d", re.I)
_RESULT = re.compile(r"=|\\boxed")
_UNFINISHED = re.compile(r"(?:[-+/&({\\;]|;}|[^*]\*)$")
_SENTENCE_END = re.compile(r"[.!?\u3002][$*)]*$")
_CONTINUES = re.compile(r"[=+&/),]|\\(approx|times|cdot|leq?|geq?|implies|Rightarrow|quad)\b|[a-z]+ [a-z$\\]")


def segment(solution: str) -> list[str]:
    """Cuts a solution into paragraphs, and those into lines where each line is a step. The pieces join to the text.

    A displayed formula stays whole and with its sentence, and a heading with what it heads.
    """
    paragraphs = cut(solution, _BLANK_LINE)
    alone = sum(not _FILLER.fullmatch(each) for each in paragraphs) == 1
    pieces = cut(solution, r"\n\s*") if alone else [step for each in paragraphs for step in _steps_in(each)]
    chunks: list[list[str]] = [[]]
    previous = ""
    for piece in pieces:
        if not _FILLER.fullmatch(piece):
            if previous and not _belong_together(previous, piece.strip()):
                chunks.append([])
            previous = piece.strip()
        chunks[-1].append(piece)
    return list(map("".join, chunks)) if previous else []


def ends_step(start: str, split: Callable[[str], list[str]] = segment) -> bool:
    """Whether a sentence on the line after the `start` of a solution would be a new step."""
    rest = _BLOCK_EDGE.findall(start, max(_blocks(start), default=-1) + 1)
    return (
        not any(edge.startswith(_OPENERS) for edge in rest)
        and len(split(f"{start}Next.")) > len(split(start)) > 0
    )


def _steps_in(paragraph: str) -> list[str]:
    """Its lines are steps if they are numbered so, if each has a result, or if they are a run of sentences."""
    lines = cut(paragraph, r"\n\s*")
    said = [line.strip() for line in lines]
    sentences = sum(bool(_SENTENCE_END.search(line)) for line in said) > 2
    steps, has_result = [[lines[0]]], False
    for line, (before, after) in zip(lines[1:], itertools.pairwise(said), strict=True):
        has_result = has_result or bool(_RESULT.search(before))
        results = has_result and bool(_RESULT.search(after))
        if _SENTENCE_END.search(before):
            apart = results or sentences
        else:
            apart = results and not _UNFINISHED.search(before) and not _CONTINUES.match(after)
        if apart or _NUMBERED.match(after) or _FILLER.fullmatch(before):
            steps.append([])
            has_result = False
        steps[-1].append(line)
    return list(map("".join, steps))


def cut(text: str, gap: str) -> list[str]:
    """Cuts after each match of `gap` that is outside displayed formulas and code. The pieces join to the text."""
    blocks = _blocks(text)
    cuts = [match.end() for match in re.finditer(gap, text) if not bisect.bisect(blocks, match.start()) % 2]
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


def _blocks(text: str) -> list[int]:
    """The start and end of each displayed formula or code block, as one rising list."""
    edges: list[int] = []
    start, closer = 0, None
    for match in _BLOCK_EDGE.finditer(text):
        if match[0] == closer:
            edges += [start, match.end() - 1]
            closer = None
        elif closer is None and match[0].startswith(_OPENERS):
            start, closer = match.start(), match[0].replace("[", "]").replace("\\begin", "\\end")
    return edges


def _belong_together(before: str, after: str) -> bool:
    sentence_goes_on = _CLOSES_FORMULA.search(before) and after[0].islower()
    return bool(_LEADS_ON.search(before) or _OPENS_FORMULA.match(after) or sentence_goes_on)


def escape(text: str) -> str:
    """Makes chunk tags inside a problem or a step harmless, so that they mark no boundary."""
    return re.sub(r"<(/?chunk>)", r"&lt;\1", text)


def tag(chunks: Sequence[str]) -> str:
    """Wraps each chunk in tags. The white space between chunks stays outside them."""
    return "".join(
        f"{OPEN}{escape(chunk.strip())}{CLOSE}{chunk[len(chunk.rstrip()) :]}" for chunk in chunks
    ).strip()


def usual_gap(responses: Iterable[str]) -> str:
    """The white space that tagged responses most often have between two chunks; with none to go by, a blank line."""
    gaps = Counter(gap for response in responses for gap in re.findall(rf"{CLOSE}(\s*){OPEN}", response))
    return max(gaps, key=gaps.__getitem__, default="\n\n")


def untag(text: str) -> str:
    return re.sub(f"{CLOSE}{OPEN}", "\n", text).replace(OPEN, "").replace(CLOSE, "")


class Chunk(NamedTuple):
    text: str
    end: int
    """How many of the sampled tokens it takes to reach the chunk's end."""


def find_chunks(pieces: Sequence[bytes]) -> list[Chunk]:
    """The chunks of a response, given the bytes of its tokens as they were sampled.

    Text outside tags joins the chunk before it, or the first, so nothing goes unjudged. A boundary
    inside a token, such as `>\\n`, moves to the end of that token.
    """
    data = b"".join(pieces)
    # A chunk starts at an opening tag that has text after it, except the first, which starts the response.
    parts = itertools.pairwise([*(m.start() for m in re.finditer(OPEN.encode(), data)), len(data)])
    starts = [
        start for start, end in parts if _TAG.sub(b"", data[start:end]).decode(errors="replace").strip()
    ]
    spans = itertools.pairwise([0, *starts[1:], len(data)])
    return _as_chunks(pieces, [(start, start + len(data[start:end].rstrip())) for start, end in spans])


def find_paragraphs(pieces: Sequence[bytes]) -> list[Chunk]:
    """The usual steps, to compare chunks with: the response is cut after every blank line, whatever its tags."""
    data = b"".join(pieces)
    cuts = [match.end() for match in re.finditer(_BLANK_LINE.encode(), data)]
    return _as_chunks(pieces, list(itertools.pairwise([0, *cuts, len(data)])))


def _as_chunks(pieces: Sequence[bytes], spans: list[tuple[int, int]]) -> list[Chunk]:
    data, token_ends = b"".join(pieces), list(itertools.accumulate(map(len, pieces)))
    return [
        Chunk(text, bisect.bisect_left(token_ends, end) + 1)
        for start, end in spans
        if (text := untag(data[start:end].decode(errors="replace")).strip())
    ]
