"""The policy's and the judge's prompts, as Jinja templates that users can replace."""

import functools
from collections.abc import Sequence

import jinja2
import jinja2.meta
import pydantic
from etils import epath
from jinja2.sandbox import SandboxedEnvironment

from stepwiser_jax.method.chunks import escape
from stepwiser_jax.runtime.settings import Settings

_POLICY = """\
Solve the problem. Put each part of your reasoning between <chunk> and </chunk>, \
and the final answer in \\boxed{}.

{{ problem }}"""

# The new chunk comes last, so that all the prompts of one solution share a prefix.
_JUDGE = """\
Below are a problem and the start of a solution, in chunks. Judge only the last chunk. Say what it sets out \
to do, then check its logic and arithmetic for explicit errors. A chunk that calculates nothing can be right. \
End with \\boxed{Positive} if it is right, or \\boxed{Negative} if it is wrong.

Problem: {{ problem }}

{% for text in previous %}<chunk>{{ text }}</chunk>
{% endfor %}<chunk>{{ chunk }}</chunk>"""

_JINJA = SandboxedEnvironment(undefined=jinja2.StrictUndefined)
_compile = functools.cache(_JINJA.from_string)


class Prompts(Settings):
    """Each is the text of a template, or the path of a `.jinja` file."""

    policy: str = _POLICY
    """Uses `problem`."""
    judge: str = _JUDGE
    """Uses `problem`, `chunk` and, if it likes, the list `previous`."""

    @pydantic.field_validator("policy", "judge")
    @classmethod
    def _read_and_check(cls, template: str, info: pydantic.ValidationInfo) -> str:
        required = {"problem"} if info.field_name == "policy" else {"problem", "chunk"}
        allowed = required if info.field_name == "policy" else required | {"previous"}
        try:
            if template.endswith(".jinja"):
                template = epath.Path(template).read_text()
            used = jinja2.meta.find_undeclared_variables(_JINJA.parse(template))
            if not required <= used <= allowed:
                raise ValueError(
                    f"must use {sorted(required)} and may use {sorted(allowed)}, but uses {sorted(used)}"
                )
            _compile(template).render(problem="?", previous=["?"], chunk="?")
        except (OSError, jinja2.TemplateError) as error:
            raise ValueError(f"can't use the template: {error}") from None
        return template


def policy_prompt(template: str, problem: str) -> str:
    return _compile(template).render(problem=escape(problem))


def judge_prompt(template: str, problem: str, steps: Sequence[str]) -> str:
    """Asks about the last of `steps`."""
    *previous, chunk = (escape(step.strip()) for step in steps)
    return _compile(template).render(problem=escape(problem), previous=previous, chunk=chunk)
