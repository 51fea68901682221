"""Other people's judges: a file for the way in which each is asked, and where its score is read."""

import re
from collections.abc import Sequence
from typing import Literal

LayoutName = Literal["qwen_prm", "skywork", "math_shepherd", "rlhflow", "trl", "genprm", "critic", "prompted"]

_BY_CLASS: dict[LayoutName, tuple[str, ...]] = {
    "qwen_prm": ("ForProcessRewardModel",),
    "skywork": ("ForPrmModel", "ForRewardModel"),
    "trl": ("ForTokenClassification",),
}
_BY_NAME: dict[LayoutName, str] = {
    "qwen_prm": r"qwen2\.5-math-(7b-)?prm",
    "skywork": r"skywork.*prm",
    "math_shepherd": r"math.?shepherd.*prm",
    "rlhflow": r"rlhflow.*prm|llama3\.1-8b-prm",
    "genprm": r"genprm",
    "critic": r"thinkprm",
}


def recognise(name: str, classes: Sequence[str] = ()) -> LayoutName:
    """By the `architectures` of its config.json, or else by its name. Any other model is prompted."""
    by_class = (layout for layout, ends in _BY_CLASS.items() if any(each.endswith(ends) for each in classes))
    by_name = (layout for layout, pattern in _BY_NAME.items() if re.search(pattern, name, re.I))
    return next(by_class, None) or next(by_name, "prompted")
