"""Parts a value from its unit, and compares units."""

import re

from stepwiser_jax.tasks.notation import FUNCTIONS, TEXT, unmarked

_MEASURES = """
    mm millimeter millimetre; cm centimeter centimetre; dm decimeter; m meter metre; km kilometer kilometre;
    in inch inches; ft foot feet; yd yard; mi mile; acre; ha hectare; mg milligram; g gram; kg kilogram;
    lb pound; oz ounce; ton tonne; ml milliliter millilitre; l liter litre; gal gallon; qt quart; pt pint; cup;
    ms millisecond; s sec second; min minute; h hr hour; day; week; month; yr year; $ dollar usd euro; cent;
    ° deg degree; rad radian; c celsius; f fahrenheit; k kelvin; n newton; j joule; kj; w watt; kw; v volt;
    hz hertz; pa pascal; ev; mol mole; 2 sq square squared; 3 cu cubic cubed
"""
_SYMBOLS = {name: names.split()[0] for names in _MEASURES.split(";") for name in names.split()}
_COMPOUNDS = {
    "mph": "mi / h",
    "kph": "km / h",
    "kmph": "km / h",
    "cc": "cm 3",
    "per": "/",
    "an": "/",
    "a": "/",
}
_CHANGES_THE_VALUE = re.compile(
    r"\b(or|and|not|than|least|most|half|halves|thirds?|(four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths?"
    r"|root|factorial|plus|minus|negative|over|below|pi|sqrt|sin|cos|tan|ln|log)\b|^(squared|cubed|lakh|crore|(?-i:k)$)",
    re.I,
)
_WORDS = rf"(?:[ /.'-]|\\cdot|{TEXT}|[^\W\d_]|[$°]|\^\{{?-?\d\}}?)"
_TRAILING = re.compile(
    rf"(?<=[\d.]) \((?P<bracketed>{_WORDS}+)\)$"
    rf"|(?<=[\w)}}\]%])(?<!_)(?<!\\cdot) ?(?P<text>{TEXT}{_WORDS}+)$"
    rf"|(?<=[\d)}}%])(?P<plain> ?[^\W\d_]{_WORDS}*)$"
)


def split_unit(text: str, letters: bool = False) -> tuple[str, str]:
    """The value, and its unit or "". A letter that isn't set as text is a variable, unless `letters` and spaced."""
    if not (match := _TRAILING.search(text)) or not match.lastgroup:
        return text, ""
    value, written = text[: match.start()].strip(), match[match.lastgroup]
    unit = unmarked(written).strip()
    first = (re.findall(r"[^\W\d_]+|[$°]", unit) or [""])[0]
    known = _symbol(first) in _SYMBOLS or first in _COMPOUNDS
    has_value = re.search(r"\d|\\pi", value) and not (first == "°" and re.search(FUNCTIONS, value))
    if not has_value or _CHANGES_THE_VALUE.search(unit):
        return text, ""
    if match.lastgroup != "plain":
        found = known or len(first) > 1
    elif re.search(r"(?<![\\a-z])[a-zA-Z]", re.sub(r"\de[-+]?\d", "", value)):
        found = False
    elif re.match("[\u3040-\ud7af]", first):  # Chinese, Japanese or Korean.
        found = True
    elif len(first) == 1:
        found = known and written[0] == " " and (letters or "/s" in unit)
    else:
        found = known or (
            written[0] == " " and bool(re.match(r"(?!abc)(?=.*[aeiouy])(?![xyz]+$)\w{3}", first))
        )
    return (value, unit) if found else (text, "")


def same_unit(one: str, other: str) -> bool:
    """Either may say less than the other, but they must not differ: `feet` fits `feet long`, not `square feet`."""
    for ours, theirs in zip(_parts(one), _parts(other), strict=False):
        measures = [words & {*_SYMBOLS.values()} for words in (ours, theirs)]
        if not (measures[0] == measures[1] if all(measures) else True):
            return False
        ours, theirs = ours - measures[0], theirs - measures[1]
        if not (ours <= theirs or theirs <= ours):
            return False
    return True


def _symbol(word: str) -> str:
    word = word.lower()
    return _SYMBOLS.get(word) or _SYMBOLS.get(stem := word.removesuffix("s")) or re.sub("(ie|e|y)$", "", stem)


def _parts(unit: str) -> list[set[str]]:
    """The words of the numerator, and of each denominator."""
    unit = re.sub(r"(\w+)\^\{-(\d)\}", r"/\1 \2", unit.replace("\\cdot", " ")).replace(" 1", "")
    unit = re.sub(r"(?<=\w) in\b|\bunits?\b|(?:°|degrees?) ?(?=[CF])", " ", unit)
    unit = re.sub(r"[a-z]+", lambda word: _COMPOUNDS.get(word[0], word[0]), unit)
    return [{*map(_symbol, re.findall(r"[^\W\d_]+|[\d$°]", part))} for part in unit.split("/")]
