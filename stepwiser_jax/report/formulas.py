"""Turns the formulas in a text into MathML, as plain data from which the page builds its own elements."""

import html
import re
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

# As in Pandoc, a lone $ opens before a character and closes after one, and not before a digit: $2 and $3 are prices.
_FORMULA = re.compile(
    r"\$\$(?P<a>[^$]{1,2000})\$\$|\\\[(?P<b>(?:(?!\\\[).){1,2000}?)\\\]|\\\((?P<c>(?:(?!\\\().){1,2000}?)\\\)"
    r"|(?<!\\)\$(?P<d>(?!\s)(?:[^$\n\\]|\\.){1,500}(?<!\s))\$(?!\d)|(?P<e>\\boxed\{(?:[^{}]|\{[^{}]{0,200}\}){1,200}\})",
    re.S,
)
_TAGS = re.compile(
    "m(ath|row|i|n|o|text|space|frac|sqrt|root|sub|sup|subsup|under|over|underover|table|tr|td|enclose)"
)
_ATTRIBUTES = ("display", "mathvariant", "stretchy", "accent", "linethickness", "width")

Piece = str | dict[str, Any]


def with_formulas(text: str) -> list[Piece]:
    """Text, and `{tex, math}` for each formula. One that can't be read stays text."""
    pieces: list[Piece] = []
    done = 0
    for match in _FORMULA.finditer(text):
        braces = re.sub(r"\\.", "", match[0])
        if braces.count("{") != braces.count("}"):  # The converter would show it mended.
            continue
        try:
            tree = _tree(
                convert_to_element(
                    match[match.lastgroup or 0],
                    display="block" if match.lastgroup in ("a", "b") else "inline",
                )
            )
        except Exception:  # The converter's errors share no base class.
            continue
        pieces += [text[done : match.start()], {"tex": match[0], "math": tree}]
        done = match.end()
    return [*pieces, text[done:]]


def _tree(element: Element) -> list[Any]:
    """[tag, attributes, text or children...]. Links, styles and unknown tags are left out."""
    tag, text = element.tag if _TAGS.fullmatch(element.tag) else "mrow", element.text or ""
    if tag == "mi" and text.startswith("\\"):
        raise ValueError("an unknown command")
    attributes = {name: value for name, value in element.attrib.items() if name in _ATTRIBUTES}
    said = re.sub("&#x[0-9A-Fa-f]+;", lambda entity: html.unescape(entity[0]), text)
    return [tag, attributes, *([said] if said else []), *map(_tree, element)]
