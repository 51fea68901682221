"""Names each stage's folder by all that its results depend on, and says what work fills it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath

from stepwiser_jax.config import Config
from stepwiser_jax.data.solutions import Item
from stepwiser_jax.judging.interface import StepJudge
from stepwiser_jax.judging.loading import find_judge, load_judge
from stepwiser_jax.model.model import Model
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import fingerprint
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.sampling.devices import Devices
from stepwiser_jax.stages import (
    annotate,
    evaluate,
    label,
    reuse,
    search,
    segment,
    select,
    self_segment,
    sft,
    train_judge,
    train_policy,
)
from stepwiser_jax.stages.context import Context
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.store.runs import borrow
from stepwiser_jax.tasks.rated import RatedSteps
from stepwiser_jax.tasks.task import Task

Workflow = dict[Folder, Callable[[], dict[str, Any]]]
Start = tuple[Any, Callable[[], Model]]
"""What identifies a model, if no earlier folder does, and a function that loads it."""


def lay_out(c: Config, run_dir: epath.Path, context: Context, items: Sequence[Item]) -> Workflow:
    """In the method's order. A folder that is reused from another run is finished, so its work is never called."""
    flow, task = _Flow(c, run_dir, context), context.task
    if isinstance(task, RatedSteps):
        labelled = flow.label(label.from_task(c.label, task), **flow.basis)
        flow.judge(flow.other_model() or flow.untuned_model(task), labelled, items)
        return flow.workflow
    tuned = flow.borrow_policy(c.reuse.lender) if c.reuse.lender else flow.tune_policy()
    annotated = flow.annotate(tuned)
    labelled = flow.label(label.from_annotations(c.label, task, annotated), annotated=annotated, **flow.basis)
    trained = flow.judge(
        flow.other_model() or (None, lambda: context.load(tuned.path / "latest")), labelled, items
    )
    flow.use_judge(tuned, trained)
    return flow.workflow


class _Flow:
    """A method that returns a folder has added its stages to `workflow`."""

    def __init__(self, config: Config, run_dir: epath.Path, context: Context) -> None:
        self.config, self.run_dir, self.context = config, run_dir, context
        self.workflow: Workflow = {}
        self.problems = {
            split: fingerprint([(problem.text, problem.answer, problem.solution) for problem in members])
            for split, members in context.task.splits.items()
        }
        # These reach the later stages' fingerprints through the run's own `sft`, if it has one.
        lacks_sft = config.reuse.lender or config.task.steps
        basis = lacks_sft and [self.problems, config.seed, config.model.precision]
        self.basis = _if_set(basis=basis, task=context.task.identity)

    def tune_policy(self) -> Folder:
        c, context, task = self.config, self.context, self.context.task
        start = c.model.handle(c.seed)
        made_from = {"model": start.identity(), "precision": c.model.precision}
        if teacher := c.segment.teacher:
            identity, local = (None, None) if teacher.url else reuse.find_model(teacher.model, context.mesh)
            segmented = Folder(
                self.run_dir,
                "segment",
                settings=c.segment,
                problems=self.problems,
                prompts=[c.prompts.base, getattr(c.prompts, teacher.template_name)],
                checker=[task.identity, c.task.check_seconds],
                teacher=identity,
                seed=c.seed,
                **made_from,
            )
            self.workflow[segmented] = lambda: self_segment.run(
                c.segment, context, lambda: start.load(context.mesh), local, segmented
            )
        else:
            segmented = Folder(self.run_dir, "segment", settings=c.segment, problems=self.problems)
            self.workflow[segmented] = lambda: segment.run(c.segment, task, segmented)
        # The judge's prompt and the task's code reach the warm start only through its worked checks.
        teaches_checking = (
            type(task).worked_checks is not Task.worked_checks  # A teacher's solutions don't exist yet.
            if teacher
            else any(map(task.worked_checks, task.splits["train"]))
        )
        tuned = Folder(
            self.run_dir,
            "sft",
            settings=c.sft,
            segmented=segmented,
            **made_from,
            prompts=[c.prompts.policy, c.prompts.judge if teaches_checking else None],
            seed=c.seed,
            **_if_set(task=teaches_checking and task.identity),
        )
        self.workflow[tuned] = lambda: (
            sft.run(c.sft, context, lambda texts: start.load(context.mesh, texts=texts), segmented, tuned)
            | (self_segment.compare(c.segment, context, segmented, tuned) if teacher else {})
        )
        return tuned

    def borrow_policy(self, lender: str) -> Folder:
        segmented, tuned = borrow(lender, "segment"), borrow(lender, "sft")
        reuse.check_policy(segmented, tuned, self.problems, self.config.prompts.policy)
        self.workflow |= dict.fromkeys((segmented, tuned), dict)
        return tuned

    def annotate(self, tuned: Folder) -> Folder:
        c, context = self.config, self.context
        demand = annotate.Demand(
            c.label.labeller(), c.train_judge.steps * c.train_judge.batch, c.label.balance
        )
        rule = dataclasses.asdict(demand.labeller)
        if c.reuse.annotations:
            reuse.check_annotations(annotated := borrow(c.reuse.annotations, "annotate"), tuned, rule)
            self.workflow[annotated] = dict
            return annotated
        if c.annotate.stop_when_enough and (
            c.judge.one_pass or c.label.min_confidence or c.label.second_judge
        ):
            log.warning(
                "annotate.stop_when_enough counts steps, before label's filters. This judge will get fewer "
                "examples than it reads, and see some twice."
            )
        drawing = c.annotate.model_dump(include=annotate.SAMPLE_SETTINGS)
        drawing |= {
            "check_seconds": c.task.check_seconds,
            **_if_set(steps=c.annotate.identity().get("steps")),
        }
        samples = Folder(self.run_dir, "samples", settings=drawing, tuned=tuned, **self.basis)
        given = reuse.given_solutions(c.reuse.solutions, context.task) if c.reuse.solutions else None
        annotated = Folder(
            self.run_dir,
            "annotate",
            settings=c.annotate,
            tuned=tuned,
            samples=samples.identity(),
            rule=rule if c.annotate.adaptive or c.annotate.stop_when_enough else None,
            budget=[demand.examples, demand.balanced] if c.annotate.stop_when_enough else None,
            # Not named `given`: folders with that input have labels from steps that were joined with no gap.
            **_if_set(solutions=given and fingerprint(given)),
        )
        self.workflow[annotated] = lambda: annotate.run(
            c.annotate, context, demand, given, tuned, samples, annotated
        )
        return annotated

    def label(self, shards: label.Shards, **inputs: Any) -> Folder:
        c, mesh, second = self.config, self.context.mesh, self.config.label.second_judge

        consulted = _if_set(second=second and reuse.find_model(second, mesh)[0])
        labelled = Folder(self.run_dir, "label", settings=c.label, **inputs, **consulted)
        self.workflow[labelled] = lambda: label.run(
            c.label, c.seed, shards, self._other_judge(second) if second else None, labelled
        )
        return labelled

    def other_model(self) -> Start | None:
        source = self.config.reuse.judge
        return reuse.find_model(source, self.context.mesh) if source else None

    def untuned_model(self, task: RatedSteps) -> Start:
        start = self.config.model.handle(self.config.seed)
        return start.identity(), lambda: start.load(
            self.context.mesh,
            texts=(text for *_, rated in task.solutions("train") for text in (rated.problem, *rated.steps)),
        )

    def judge(self, start: Start, labelled: Folder, items: Sequence[Item]) -> Folder:
        c, context, (identity, load) = self.config, self.context, start

        def untrained() -> Model:
            model = load()
            if c.judge.kind == "classifier":
                return model.as_classifier(c.judge.classes, context.mesh)
            if model.arch.classes:
                raise UserError(f"reuse.judge is a classifier, so it can't start a {c.judge.kind} judge")
            return model

        trained = Folder(
            self.run_dir,
            "train_judge",
            settings=c.train_judge,
            judge=c.judge,
            prompt=c.judge.template(c.prompts),
            labelled=labelled,
            **_if_set(start=identity),
        )
        self.workflow[trained] = lambda: train_judge.run(
            c.train_judge, c.judge, c.label.balance, context, untrained, labelled, trained
        )
        evaluated = Folder(
            self.run_dir,
            "evaluate",
            items=fingerprint([dataclasses.astuple(item) for item in items]),
            temperature=c.evaluate.temperature,
            trained=trained,
            **_if_set(votes=c.evaluate.identity().get("votes")),
        )
        lent = [each for each in self.workflow if each.stage in ("segment", "label") and c.reuse.lender]
        self.workflow[evaluated] = lambda: evaluate.run(
            c.evaluate, items, c.judge, context, untrained, trained, lent, evaluated
        )
        return trained

    def use_judge(self, tuned: Folder, trained: Folder) -> None:
        c, context, other = self.config, self.context, self.config.reuse.trained_judge
        policy = {"tuned": tuned, "check_seconds": c.task.check_seconds, **self.basis}
        guide: dict[str, Any] = {"trained": reuse.find_model(other, context.mesh)[0] if other else trained}

        def own_judge() -> StepJudge:
            return context.judge(context.load(trained.path / "best"), c.judge)

        judge = self._other_judge(other) if other else own_judge
        # The run's own judge already rests on the policy, and on the checker unless its annotations are reused.
        checker = _if_set(check_seconds=c.reuse.annotations and c.task.identity().get("check_seconds"))
        searched = Folder(self.run_dir, "search", settings=c.search, **guide, **policy if other else checker)
        self.workflow[searched] = lambda: search.run(c.search, context, judge, tuned, searched)
        policy["prompts"] = [c.prompts.policy]
        selected = Folder(self.run_dir, "select", settings=c.select, **guide, **policy)
        self.workflow[selected] = lambda: select.run(c.select, context, judge, tuned, selected)
        rewards = guide if c.train_policy.step_weight else {}
        improved = Folder(self.run_dir, "train_policy", settings=c.train_policy, **rewards, **policy)
        self.workflow[improved] = lambda: train_policy.run(c.train_policy, context, judge, tuned, improved)

    def _other_judge(self, source: str) -> Callable[[], StepJudge]:
        return lambda: load_judge(find_judge(source), Devices(self.context.mesh, self.config.sampler))


def _if_set(**inputs: Any) -> dict[str, Any]:
    """An input that is unset stays out of the fingerprint, as it is in runs stored before it existed."""
    return {name: value for name, value in inputs.items() if value}
