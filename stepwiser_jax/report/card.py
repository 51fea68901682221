"""The model card of an export."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepwiser_jax.judging.loading import Card
from stepwiser_jax.report.page import TEMPLATES
from stepwiser_jax.report.text import figure, headline, printable
from stepwiser_jax.runtime.settings import validate
from stepwiser_jax.store.files import read_record
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.store.runs import is_run, open_folder


def model_card(trained: Folder, notes: dict[str, Any]) -> str:
    card = validate(Card, notes["judge"]) if "judge" in notes else None
    prompt = card.judge.template(card.prompts) if card else notes["prompts"]["policy"]
    stages = {folder.stage: folder for folder in _lineage(trained)}
    settings = {stage: folder.inputs.get("settings", {}) for stage, folder in stages.items()}
    return TEMPLATES.get_template("card.md.jinja").render(
        judge=card and card.judge,
        base=_base_model(trained),
        prompt=_fenced("jinja", prompt),
        settings=_fenced(
            "json", json.dumps(settings | ({"judge": card.judge.identity()} if card else {}), indent=2)
        ),
        headlines={stage: headline(stage, folder.summary) for stage, folder in stages.items()},
        evaluations=list(_evaluations(trained)),
        figure=figure,
        cell=lambda text: re.sub(r"([^\w ,.-])", r"\\\1", printable(text)),
    )


def _lineage(folder: Folder) -> Iterator[Folder]:
    """The stages of its own run that it was made from, in order, and then itself."""
    for name in ("segmented", "tuned", "annotated", "labelled"):
        if (
            name in folder.inputs
            and ((path := folder.path.parent.parent / folder.inputs[name]) / "done.json").exists()
        ):
            yield from _lineage(open_folder(path))
    yield folder


def _evaluations(trained: Folder) -> Iterator[dict[str, Any]]:
    """Every one of these weights, so that none is picked for its score."""
    for done in sorted(trained.path.parent.parent.glob("evaluate/*/done.json"), key=str):
        if (folder := open_folder(done.parent)).inputs["trained"] == trained.identity():
            yield {"votes": 1, **folder.inputs, **folder.summary}


def _base_model(trained: Folder) -> str | None:
    """The Hub id, if the run's latest config is the one that made these weights."""
    if not is_run(run_dir := trained.path.parent.parent):
        return None
    record = read_record(run_dir / "run.json")
    source, reused = record["config"]["model"]["source"], record["config"].get("reuse", {})
    own = record["stages"].get(trained.stage) == trained.identity() and not any(
        map(reused.get, ("policy", "annotations", "judge"))
    )
    return (
        source
        if own and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source or "") and not Path(source).exists()
        else None
    )


def _fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
