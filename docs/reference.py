"""Prints configuration.md from the config classes. `make docs` runs it, and a test holds the page to it."""

import json
import typing
from collections import defaultdict
from collections.abc import Iterator

from pydantic.fields import FieldInfo

from stepwiser_jax.config import Config
from stepwiser_jax.runtime.settings import SPEED_ONLY, Settings, section_of

_OPENING = """\
<!-- Written by `make docs` from the docstrings of the config classes. Edit those. -->
# Configuration

A config is a YAML file. `extends` names another file, relative to this one, or a packaged config; sections are merged
key by key. Overrides such as `label.rule=abs_q` come last, and take `null` and `[a, b]` too. Other paths are relative
to the working directory. `stepwiser configs` lists the packaged configs, and `stepwiser configs demo` prints one with
every key. The defaults are the paper's settings for its 7B model, where it gives them, but for
`train_judge.teach_verdicts`.

Keys marked † change speed and memory, and results only by rounding. Changing one repeats no finished work.
"""

Key = tuple[type[Settings], str, str, FieldInfo]
"""The class that first declares it, its section, its name, and the field."""


def keys(cls: type[Settings], section: str = "") -> Iterator[Key]:
    for name, field in cls.model_fields.items():
        inner = section_of(field)
        if field.description or not inner:
            yield (
                [base for base in cls.__mro__ if name in getattr(base, "model_fields", ())][-1],
                section,
                name,
                field,
            )
    for name, field in cls.model_fields.items():
        if inner := section_of(field):
            yield from keys(inner, f"{section}.{name}".lstrip("."))


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "built in" if "{{" in str(value) else "`" + json.dumps(value).replace('"', "") + "`"


def page() -> Iterator[str]:
    tables: dict[type[Settings], dict[str, dict[str, FieldInfo]]] = defaultdict(lambda: defaultdict(dict))
    for owner, section, name, field in keys(Config):
        tables[owner][name][section] = field
    yield _OPENING
    for owner, rows in tables.items():
        sections = ", ".join(f"`{section}`" for section in next(iter(rows.values())) if section)
        yield f"## {sections or 'Top level'}\n"
        yield from [f"{owner.__doc__}\n"] if owner.__doc__ else ()
        yield "| Key | Default | Meaning |\n|---|---|---|"
        for name, fields in rows.items():
            field, defaults = (
                owner.model_fields[name],
                {section: default(each) for section, each in fields.items()},
            )
            if not field.description:
                raise ValueError(f"{owner.__name__}.{name} needs a docstring")
            alike = len(set(defaults.values())) == 1
            shown = (
                next(iter(defaults.values()))
                if alike
                else "; ".join(f"{value} in `{section}`" for section, value in defaults.items())
            )
            words = [each for each in typing.get_args(field.annotation) if isinstance(each, str)]
            choices = f" One of {', '.join(f'`{word}`' for word in words)}." if words else ""
            mark, meaning = " †" * (SPEED_ONLY in field.metadata), " ".join(field.description.split())
            yield f"| `{name}`{mark} | {shown} | {meaning}{choices} |"
        yield ""


if __name__ == "__main__":
    print("\n".join(page()), end="")
