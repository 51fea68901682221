"""Rewrites the many ways to write an answer into one, by a table."""

import re
import unicodedata
from collections.abc import Callable

TEXT = "\u2063"
"""Marks a word that was set as text, so that the m of `5\\text{ m}` is no variable."""

_SIGNS = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2014", "-")
    | {"\u2019": "'", "\u2044": "/", "\u2236": ":", "、": ",", "。": ""}
    | {"°": "^\\circ ", "º": "^\\circ ", "℃": "^\\circ C", "℉": "^\\circ F", "ℝ": "\\mathbb{R}"}  # noqa: RUF001
    | {
        sign: f"\\{name} "
        for name, signs in {
            "cdot": "\u00d7·⋅∙",
            "div": "÷",
            "pi": "π",
            "infty": "∞",
            "le": "≤⩽≦",
            "ge": "≥⩾≧",
            "ne": "≠",
            "approx": "≈",
            "pm": "±",
            "mp": "∓",
            "cup": "\u222a",
            "cap": "∩",
            "in": "∈",
            "emptyset": "∅",
            "dots": "…⋯",
            "sqrt": "√",
            "sqrt[3]": "∛",
            "angle": "∠",
        }.items()
        for sign in signs
    }
)
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_COUNTING = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_NUMBERS = {word: str(number) for number, word in enumerate(_COUNTING.split())}
FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp"


def _plain(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0]).replace("\u2212", "-").replace("\u2044", "/")


def _text(match: re.Match[str]) -> str:
    if match[1].strip() in ("e", "i", "d"):
        return match[1]
    return re.sub(rf"(?<![\\A-Za-z{TEXT}])(?=[A-Za-z])", TEXT, match[1])


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, cycle = match[1], match[2], re.sub(r"\D", "", match[3])
    top = int(whole + fixed + cycle) - int(whole + fixed or "0")
    return f"(\\frac{{{top}}}{{{'9' * len(cycle)}{'0' * len(fixed)}}})"


_Rule = tuple[str, str | Callable[[re.Match[str]], str]]
_TABLE: list[_Rule] = [
    # Unicode.
    (r"[⁰¹²³⁴-⁹⁺⁻ⁿ]+", lambda match: f"^{{{_plain(match)}}}"),
    (r"[₀-₉]+", lambda match: f"_{{{_plain(match)}}}"),
    (r"[¼-¾⅐-⅞]", lambda match: "\\frac{{{}}}{{{}}}".format(*_plain(match).split("/"))),
    (rf"[^\0-\x7f{TEXT}]+", _plain),
    # Layout.
    (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (
        r"^\s*\$(?=[\d.,]+(?:\s+\w+)*\s*$)|^\s*-\\?\$(?=\d)",
        lambda match: match[0].replace("\\", "").replace("$", "\\$"),
    ),
    (r"(\\\\)(?:\[\w+\])?|\\[,;: ]|\\q?quad\b|~|\s+", lambda match: "\\\\ " if match[1] else " "),
    (r"(?<!\\)\$|\\[!()\[\]]|\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|rm|bf)(?![a-zA-Z])\.?", ""),
    (r"\\phantom *(?:\{[^{}]*\}|-)", ""),
    (r"\\(?:math(?:bf|it)|boldsymbol|underline|boxed) *\{((?:[^{}]|\{[^{}]*\})*)\}", r"\1"),
    *[(r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|mathrm|mbox) *\{((?:[^{}]|\{[^{}]*\})*)\}", _text)] * 2,
    (r" +", " "),
    (r"^ ?(\*\*|\"|`)(.+)\1[ .]*$", r"\2"),
    (r"(?<=\d\.\d)(\d*) ?(?:\.\.\.|\\[lc]?dots) ?$", r"\1"),
    (r"\.\.\.|\\[lc]dots", r"\\dots "),
    (r"^ | ?[.,;]? ?$", ""),
    # Synonyms.
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\[dt]binom", r"\\binom"),
    (r"\\leq?(?:slant)?(?![a-z])|<=", r"\\le "),
    (r"\\geq?(?:slant)?(?![a-z])|>=", r"\\ge "),
    (r"\\neq(?![a-z])|\\not ?=", r"\\ne "),
    (r"\\lt(?![a-z])", "<"),
    (r"\\gt(?![a-z])", ">"),
    (r"\\mid(?![a-z])", "|"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\varnothing|\\\{ ?\\\}", r"\\emptyset"),
    (rf"^\\mathbb ?\{{?R\}}?$|^(?i:{TEXT}?all {TEXT}?real(?:s| {TEXT}?numbers))$", r"(-\\infty,\\infty)"),
    (r"(?<=\\in) ?\\mathbb ?\{?R\}?$", r"(-\\infty,\\infty)"),
    (rf"(?<![\\\w]){TEXT}?(?:oo(?= ?[)\]])|(?<=-)oo\b|^[iI]nfinity$)", r"\\infty"),
    (r"\\times(?![a-z])", r"\\cdot "),
    (r"\*\*", "^"),
    (r"\^ ?\(([^()]*)\)|\^ ?(-\d+|\d\d+)", r"^{\1\2}"),
    (r"\^ ?(?:\{ ?\\circ ?\}|\\circ)|\\degree", rf" {TEXT}° "),
    (rf"\\?%|(?<=[\d}} ]){TEXT}?per ?{TEXT}?cent\b", r"\\%"),
    (rf"(?<![\\a-z{TEXT}])(sqrt|{FUNCTIONS})(?= ?\()|(?<=[\d*/(])(pi)\b|^(pi)(?= ?[/*^+-]|$)", r"\\\1\2\3"),
    (r"(?<=\d) pi\b", r"\\pi"),
    (r"(\\sqrt(?:\[\d\])?) ?(?:\(((?:[^()]|\([^()]*\))*)\)|(\d+(?:\.\d+)?|[A-Za-z]))", r"\1{\2\3}"),
    (
        r"\\frac ?(\d|\{[^{}]*\}) ?(\d|\{[^{}]*\})",
        lambda m: f"\\frac{{{m[1].strip('{}')}}}{{{m[2].strip('{}')}}}",
    ),
    (rf"^(?:\\approx|{TEXT}?(?i:about|approximately|exactly)) ?(?=[\d\\-])", ""),
    (rf"^{TEXT}?(?i:option|choice) (?=\W*[A-J]\b)", ""),
    (r"^\\\{ ?([a-z])(?: ?\\in ?\\mathbb ?\{?R\}?)? ?[|:](.*\1.*)\\\}$", r"\2"),
    (r"^\{([^{}]*)\}$", r"\\{\1\\}"),
    # Units.
    (rf"(?<=\d) ?\\frac\{{ ?({TEXT}[^{{}}]+)\}}\{{ ?({TEXT}(?:[^{{}}]|\{{-?\d\}})+)\}}$", r" \1/\2"),
    (rf"\\mu ?{TEXT}", f" {TEXT}micro"),
    (r"(?<=\d) (?:\\Omega|\u03a9)$", f" {TEXT}ohm"),
    # Numbers.
    (rf"^(\d+)(?:\^\{{{TEXT}?(?:st|nd|rd|th)\}}|{TEXT}?(?:st|nd|rd|th))$", r"\1"),
    (rf"^{TEXT}?([A-Za-z]+)$", lambda match: _NUMBERS.get(match[1].lower(), match[0])),
    (r"(?<![\w.^_])(?<!\d )[1-9]\d{0,2}(?: \d{3})+(?!\d| \d|/)", lambda match: match[0].replace(" ", "")),
    (
        r"(\d*)\.(\d*) ?(\\(?:overline|bar) ?(?:\{\d+\}|\d)|\(\d+\)|\\dot ?\{?\d\}?(?:\d*\\dot ?\{?\d\}?)?)",
        _repeating,
    ),
    (
        r"(?<![\w.^_])(\d+)(?: (\d+)/(\d+)(?![\d.^])| ?\\frac\{(\d+)\}\{(\d+)\}(?!\^))",
        r"(\1+\\frac{\2\4}{\3\5})",
    ),
    (r"(-?)(?:\\\$|[€£¥]) ?(-?[\d.]+(?:,\d{3})*(?:\.\d+)?)(?= ?$|, )", rf"\1\2 {TEXT}$"),
    (r"\\\$|[€£¥]", ""),
    (
        r"(?<![\w.,(\[{])-?[1-9]\d{0,2}(?:,\d{3})+(?=\.\d| ?[^\d,)\]}]|, )",
        lambda match: match[0].replace(",", ""),
    ),
    (
        rf"(?<=[\d)}}]) ?{TEXT}?({'|'.join(_SCALES)})s?\b",
        lambda match: f"\\cdot {_SCALES[match[1]]}",
    ),
    # Spaces stay only where they part words or numbers.
    (rf"(?<![\w.,)}}%]) | (?![\w{TEXT}(])|(?<=,) (?!\d{{3}})|(?<=\\[a-z]{{2}}) (?=\d)", ""),
]
_RULES = [(re.compile(pattern), replacement) for pattern, replacement in _TABLE]


def rewrite(answer: str) -> str:
    text = answer.replace(TEXT, "").translate(_SIGNS)
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return text.strip()


def unmarked(text: str) -> str:
    return text.replace(TEXT, "")
