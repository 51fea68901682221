"""Runs a config's stages in order, skipping those that are finished for the same settings and inputs."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from etils import epath

from stepwiser_jax.config import STAGES, Config
from stepwiser_jax.data.problems import load_task
from stepwiser_jax.data.solutions import Item
from stepwiser_jax.model.start import StartingModel
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import fingerprint
from stepwiser_jax.runtime.mesh import make_mesh
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.runtime.store import Folder, read_record, write_record, write_text
from stepwiser_jax.stages import annotate, evaluate, label, search, segment, sft, train_judge
from stepwiser_jax.stages.context import Context

Plan = dict[Folder, Callable[[], dict[str, Any]]]


def run(config: Config) -> dict[str, Folder]:
    """Returns the folder of every stage that is finished for this config."""
    run_dir, mesh = epath.Path(config.run_dir).expanduser(), make_mesh(config.mesh)
    known = (run_dir / "run.json").exists() and read_record(run_dir / "run.json")["stages"]
    start = StartingModel(config.model, mesh, config.seed)
    with closing(load_task(config.task, config.seed)) as task:
        sizes = ", ".join(f"{len(problems)} {split}" for split, problems in task.splits.items())
        log.info(f"problems: {sizes}; dropped: {task.dropped or 'none'}")
        context = Context(config.seed, task, config.prompts, mesh, config.model.precision, config.sampler)
        # A run that leaves evaluation out needs no benchmark, unless it must find an earlier evaluation.
        evaluated = known and (run_dir / known.get("evaluate", "evaluate") / "done.json").exists()
        items = evaluate.load_items(config.evaluate, task) if "evaluate" in config.stages or evaluated else []
        plan = _plan(config, run_dir, context, start, items)
        wanted = [folder for folder in plan if folder.stage in config.stages]
        for folder in wanted:
            for need in folder.needs:
                if not folder.finished and not need.finished and need not in wanted:
                    raise UserError(
                        f"{folder.stage} needs {need.stage}, which hasn't finished with these settings"
                    )
        _record(config, run_dir, plan)
        for folder in wanted:
            if folder.finished:
                log.info(f"{folder.stage}: already finished")
                continue
            log.info(f"{folder.stage}: working in {folder.path}")
            folder.run(plan[folder])
            _record(config, run_dir, plan)
    return {folder.stage: folder for folder in plan if folder.finished}


def _plan(
    c: Config, run_dir: epath.Path, context: Context, start: StartingModel, items: Sequence[Item]
) -> Plan:
    """Each stage's folder, named by all that its results depend on, and its work."""
    task = context.task
    problems = {
        split: fingerprint([(problem.text, problem.answer, problem.solution) for problem in members])
        for split, members in task.splits.items()
    }
    segmented = Folder(run_dir, "segment", settings=c.segment, problems=problems)
    # The judge's prompt reaches the warm start only through a task's worked checks.
    teaches_checking = bool(task.worked_checks(task.splits["train"][0]))
    tuned = Folder(
        run_dir,
        "sft",
        settings=c.sft,
        segmented=segmented,
        model=start.identity,
        precision=c.model.precision,
        prompts=[c.prompts.policy, c.prompts.judge if teaches_checking else None],
        seed=c.seed,
    )
    drawing = c.annotate.model_dump(include=annotate.SAMPLE_SETTINGS) | {
        "check_seconds": c.task.check_seconds
    }
    samples = Folder(run_dir, "samples", settings=drawing, tuned=tuned)
    demand = annotate.Demand(c.label.labeller(), c.train_judge.steps * c.train_judge.batch, c.label.balance)
    annotated = Folder(
        run_dir,
        "annotate",
        settings=c.annotate,
        tuned=tuned,
        samples=samples.identity(),
        rule=dataclasses.asdict(demand.labeller)
        if c.annotate.adaptive or c.annotate.stop_when_enough
        else None,
        budget=[demand.examples, demand.balanced] if c.annotate.stop_when_enough else None,
    )
    labelled = Folder(run_dir, "label", settings=c.label, annotated=annotated)
    trained = Folder(
        run_dir,
        "train_judge",
        settings=c.train_judge,
        judge=c.judge,
        prompt=c.prompts.judge,
        labelled=labelled,
    )
    benchmark = fingerprint([dataclasses.astuple(item) for item in items])
    evaluated = Folder(
        run_dir, "evaluate", items=benchmark, temperature=c.evaluate.temperature, trained=trained
    )
    searched = Folder(run_dir, "search", settings=c.search, trained=trained)
    plan: Plan = {
        segmented: lambda: segment.run(c.segment, task, segmented),
        tuned: lambda: sft.run(c.sft, context, start.load, segmented, tuned),
        annotated: lambda: annotate.run(c.annotate, context, demand, tuned, samples, annotated),
        labelled: lambda: label.run(c.label, task, c.seed, annotated, labelled),
        trained: lambda: train_judge.run(
            c.train_judge, c.judge, c.label.balance, context, tuned, labelled, trained
        ),
        evaluated: lambda: evaluate.run(c.evaluate, items, c.judge, context, tuned, trained, evaluated),
        searched: lambda: search.run(c.search, c.judge, context, tuned, trained, searched),
    }
    assert tuple(folder.stage for folder in plan) == STAGES
    return plan


def _record(config: Config, run_dir: epath.Path, plan: Plan) -> None:
    """Points the run directory at this config's folders. Figures from other settings leave the summary."""
    summary = {folder.stage: folder.summary for folder in plan if folder.finished}
    stages = {folder.stage: folder.identity() for folder in plan}
    try:
        write_record(run_dir / "run.json", {"stages": stages, "config": config.model_dump(mode="json")})
        write_text(run_dir / "summary.json", json.dumps(summary, indent=1) + "\n")
    except OSError as error:
        raise UserError(f"can't write to run_dir {run_dir}: {error}") from None
