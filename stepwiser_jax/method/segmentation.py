"""Reads a teacher's segmentation of a response. The chunks are cut from the response, and join to it."""

import itertools
import re

from stepwiser_jax.method.chunks import CLOSE, OPEN, cut
from stepwiser_jax.method.verdicts import last_box


def from_tags(response: str, reply: str) -> list[str] | None:
    """None unless the reply's chunks are the response, word for word, with only white space between them."""
    parts = re.split(f"({OPEN}|{CLOSE})", reply)
    tags, texts = parts[1::2], [text.strip() for text in parts[2::4]]
    if not tags or tags != [OPEN, CLOSE] * len(texts) or "".join(parts[4:-1:4]).strip():
        return None
    chunks, rest = [], response
    for text in texts:
        if not text or not (match := re.match(rf"\s*{re.escape(text)}(\s+|\Z)", rest)):
            return None
        chunks.append(match[0])
        rest = rest[match.end() :]
    return None if rest else chunks


def lines(response: str) -> list[str]:
    """What a teacher may start a chunk at. A displayed formula or a block of code is one line."""
    return [line for line in cut(response, r"\n\s*") if line]


def from_boundaries(response: str, reply: str) -> list[str] | None:
    """The reply's last box lists the lines that start a chunk, from 1. None unless they exist and rise."""
    box, units = last_box(reply), lines(response)
    if not box or not re.fullmatch(r"\s*\d{1,9}(\s*,\s*\d{1,9})*\s*", box.content, re.ASCII):
        return None
    starts = [int(number) - 1 for number in box.content.split(",")]
    edges = [0, *starts[starts[0] == 0 :], len(units)]
    spans = list(itertools.pairwise(edges))
    return ["".join(units[start:end]) for start, end in spans] if all(a < b for a, b in spans) else None
