"""A reasoning model's thinking, which comes before what it says."""

import re

THINK, END_THINK = "<think>", "</think>"

_START, _END = re.compile(r"\s*<think(?:ing)?>"), re.compile("</think(?:ing)?>")


def is_thinking(reply: str) -> bool:
    """Whether the reply began by thinking, and hasn't stopped. A tag that it only quotes opens nothing."""
    return bool(_START.match(reply)) and not _END.search(reply)


def after_thinking(reply: str) -> str:
    """What a judge or teacher says. The opening tag may be missing, as chat templates put it in the prompt."""
    return "" if is_thinking(reply) else _END.split(reply)[-1]


def with_thinking(thinking: object, said: str) -> str:
    """Puts back the thinking that a server has parted from a reply. With nothing said, it was cut off."""
    if not (isinstance(thinking, str) and thinking.strip()):
        return said
    return f"{THINK}\n{thinking.strip()}" + (f"\n{END_THINK}\n\n{said.lstrip()}" if said.strip() else "")
