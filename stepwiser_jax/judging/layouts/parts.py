"""What the layouts that are read in one pass have in common."""

from stepwiser_jax.model.model import Model
from stepwiser_jax.runtime.errors import UserError

_HEADS = {
    "language": "a language model's head",
    "linear": "a linear head (score)",
    "mlp": "a head of two layers (score.0 and score.2)",
    "value": "a value head (v_head.summary)",
}


def require(model: Model, layout: str, head: str, classes: int = 0, chat: bool = False) -> None:
    """Under another layout, a model would give plausible scores that mean nothing."""
    arch = model.arch
    found = arch.scorer.replace("biased", "linear") if arch.classes else "language", arch.classes
    if found != (head, classes):
        wanted, has = (
            _HEADS[kind] + f" of size {size}" * (size > 0) for kind, size in ((head, classes), found)
        )
        raise UserError(f"the layout {layout} needs {wanted}, but this model has {has}")
    if chat and not model.tokenizer.has_template:
        raise UserError(f"the layout {layout} needs a chat template, and the model's tokenizer has none")


def bare(step: str) -> str:
    """Without the line ends that parted it from its neighbours. Other spaces are tokens that its judge would see."""
    lines = step.splitlines(keepends=True)
    said = [at for at, line in enumerate(lines) if line.strip()]
    return "".join(lines[said[0] : said[-1] + 1]).rstrip("\r\n") if said else ""
