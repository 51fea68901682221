"""Names each stage's folder by all that its results depend on, and says what work fills it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath

from stepwiser_jax.config import STAGES, Config
from stepwiser_jax.data.solutions import Item
from stepwiser_jax.model.start import StartingModel
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.hashing import fingerprint
from stepwiser_jax.runtime.store import Folder
from stepwiser_jax.stages import annotate, evaluate, label, reuse, search, segment, sft, train_judge
from stepwiser_jax.stages.context import Context

Workflow = dict[Folder, Callable[[], dict[str, Any]]]


def lay_out(c: Config, run_dir: epath.Path, context: Context, items: Sequence[Item]) -> Workflow:
    """In the method's order. A folder that is reused from another run is finished, so its work is never called."""
    task, lender = context.task, c.reuse.annotations or c.reuse.policy
    problems = {
        split: fingerprint([(problem.text, problem.answer, problem.solution) for problem in members])
        for split, members in task.splits.items()
    }
    if lender:
        segmented, tuned = reuse.borrow(lender, "segment"), reuse.borrow(lender, "sft")
    else:
        start = StartingModel(c.model, context.mesh, c.seed)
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
    # These reach the later stages' fingerprints through the run's own `sft`, if it has one.
    basis = _if_set(basis=lender and [problems, c.seed, c.model.precision])

    drawing = c.annotate.model_dump(include=annotate.SAMPLE_SETTINGS) | {
        "check_seconds": c.task.check_seconds
    }
    samples = Folder(run_dir, "samples", settings=drawing, tuned=tuned, **basis)
    demand = annotate.Demand(c.label.labeller(), c.train_judge.steps * c.train_judge.batch, c.label.balance)
    given = reuse.given_solutions(c.reuse.solutions, task) if c.reuse.solutions else None
    rule = dataclasses.asdict(demand.labeller)
    if c.reuse.annotations:
        annotated = reuse.borrow(c.reuse.annotations, "annotate")
    else:
        annotated = Folder(
            run_dir,
            "annotate",
            settings=c.annotate,
            tuned=tuned,
            samples=samples.identity(),
            rule=rule if c.annotate.adaptive or c.annotate.stop_when_enough else None,
            budget=[demand.examples, demand.balanced] if c.annotate.stop_when_enough else None,
            **_if_set(given=given and fingerprint(given)),
        )
    if lender:
        borrowed = annotated if c.reuse.annotations else None
        reuse.check_borrowed(segmented, tuned, borrowed, problems, c.prompts.policy, rule)
    labelled = Folder(run_dir, "label", settings=c.label, annotated=annotated, **basis)

    other_model, untrained = (
        reuse.judge_start(c.reuse.judge, context.mesh)
        if c.reuse.judge
        else (None, lambda: context.load(tuned.path / "latest"))
    )
    trained = Folder(
        run_dir,
        "train_judge",
        settings=c.train_judge,
        judge=c.judge,
        prompt=c.prompts.judge,
        labelled=labelled,
        **_if_set(start=other_model),
    )
    benchmark = fingerprint([dataclasses.astuple(item) for item in items])
    evaluated = Folder(
        run_dir, "evaluate", items=benchmark, temperature=c.evaluate.temperature, trained=trained
    )
    searched = Folder(run_dir, "search", settings=c.search, trained=trained)
    workflow: Workflow = {
        segmented: lambda: segment.run(c.segment, task, segmented),
        tuned: lambda: sft.run(c.sft, context, start.load, segmented, tuned),
        annotated: lambda: annotate.run(c.annotate, context, demand, given, tuned, samples, annotated),
        labelled: lambda: hosts.on_first(lambda: label.run(c.label, task, c.seed, annotated, labelled)),
        trained: lambda: train_judge.run(
            c.train_judge, c.judge, c.label.balance, context, untrained, labelled, trained
        ),
        evaluated: lambda: evaluate.run(c.evaluate, items, c.judge, context, untrained, trained, evaluated),
        searched: lambda: search.run(c.search, c.judge, context, tuned, trained, searched),
    }
    assert tuple(folder.stage for folder in workflow) == STAGES
    return workflow


def _if_set(**inputs: Any) -> dict[str, Any]:
    """An input that is unset stays out of the fingerprint, as it is in runs stored before it existed."""
    return {name: value for name, value in inputs.items() if value}
