"""Runs a config's stages in order, skipping those that are finished for the same settings and inputs."""

import json
from contextlib import closing, nullcontext

from etils import epath

from stepwiser_jax.config import Config, ProfileConfig
from stepwiser_jax.data.loading import load_task
from stepwiser_jax.data.problems import read_problem_ids
from stepwiser_jax.report.page import write_report
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import fingerprint
from stepwiser_jax.runtime.mesh import make_mesh
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.stages import evaluate
from stepwiser_jax.stages.context import Context
from stepwiser_jax.store.files import read_record, write_lines, write_record, write_text
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.store.lease import lease
from stepwiser_jax.store.pins import environment, pinned, pinning
from stepwiser_jax.store.profile import profiling
from stepwiser_jax.tasks.task import Task
from stepwiser_jax.workflow import Workflow, lay_out


def run(config: Config) -> dict[str, Folder]:
    """Returns the folder of every stage that is finished for this config. All hosts call it together."""
    run_dir, mesh = epath.Path(config.run_dir).expanduser(), make_mesh(config.mesh)
    for stage in {"train_judge", "train_policy"}.intersection(config.stages):
        training = getattr(config, stage)
        if training.mini_batch < (least := hosts.count() * getattr(training, "together", 1)):
            raise UserError(
                f"{stage}.mini_batch must give each of the {hosts.count()} hosts work: at least {least}"
            )
    known = (run_dir / "run.json").exists() and read_record(run_dir / "run.json")["stages"]
    with pinning(run_dir) as save_pins, closing(_load_task(config)) as task:
        sizes = ", ".join(f"{len(problems)} {split}" for split, problems in task.splits.items())
        log.info(f"problems: {sizes}; dropped: {task.dropped or 'none'}")
        context = Context(config.seed, task, config.prompts, mesh, config.model.precision, config.sampler)
        # A run that leaves evaluation out needs no benchmark, unless it must find an earlier evaluation.
        evaluated = known and (run_dir / known.get("evaluate", "evaluate") / "done.json").exists()
        items = evaluate.load_items(config.evaluate, task) if "evaluate" in config.stages or evaluated else []
        workflow = lay_out(config, run_dir, context, items)
        wanted = [folder for folder in workflow if folder.stage in config.stages]
        _check(config, workflow, wanted)
        with lease(run_dir):
            hosts.on_first(save_pins)
            if task.dropped_rows:
                hosts.on_first(lambda: write_lines(run_dir / "dropped.jsonl", task.dropped_rows))
            hosts.on_first(lambda: _record(config, run_dir, workflow))
            unfinished = [folder for folder in wanted if not folder.finished]
            for folder in wanted:
                log.info(
                    f"{folder.stage}: "
                    + (f"working in {folder.path}" if folder in unfinished else "already finished")
                )
                if folder in unfinished:
                    _run_stage(config.profile, run_dir, folder, workflow)
                    hosts.on_first(lambda: _record(config, run_dir, workflow))
                    hosts.on_first(lambda: _report(run_dir))
            if not unfinished:  # The report may be of other settings.
                hosts.on_first(lambda: _report(run_dir))
    return {folder.stage: folder for folder in workflow if folder.finished}


def _run_stage(profile: ProfileConfig, run_dir: epath.Path, folder: Folder, workflow: Workflow) -> None:
    profiled = profile.stage == folder.stage and hosts.index() == 0
    with profiling(run_dir / "profile", profile.delay, profile.seconds) if profiled else nullcontext():
        folder.run(workflow[folder])


def _load_task(config: Config) -> Task:
    """A run keeps to its first benchmark.

    Otherwise the training problems would change, and every stage would start again.
    """

    def benchmark(known: str | None) -> str:
        if known is not None:
            return known
        if not (config.evaluate.data and (config.task.data or config.task.steps)):
            return ""
        try:
            return " ".join(sorted(read_problem_ids(config.evaluate.data)))
        except UserError as error:
            if "evaluate" in config.stages:
                raise
            log.warning(f"the problems of evaluate.data are not kept out of this run's training: {error}")
            return ""

    return load_task(config.task, config.seed, pinned("benchmark problems", benchmark).split())


def _check(config: Config, workflow: Workflow, wanted: list[Folder]) -> None:
    seen = [config.model_dump(mode="json"), [(folder.identity(), folder.finished) for folder in workflow]]
    if len(set(hosts.gather(fingerprint(seen)))) > 1:
        raise UserError("the hosts differ in their settings, problems or model, or don't share one run_dir")
    for folder in wanted:
        for need in folder.needs:
            if not folder.finished and not need.finished and need not in wanted:
                raise UserError(
                    f"{folder.stage} needs {need.stage}, which hasn't finished with these settings"
                )


def _record(config: Config, run_dir: epath.Path, workflow: Workflow) -> None:
    """Points the run directory at this config's folders. Figures from other settings leave the summary."""
    summary = {folder.stage: folder.summary for folder in workflow if folder.finished}
    homes = {folder.stage: folder.path.parent.parent for folder in workflow}
    record = {
        "stages": {folder.stage: folder.identity() for folder in workflow},
        "borrowed": {stage: str(home) for stage, home in homes.items() if home != run_dir},
        "config": config.model_dump(mode="json"),
        "environment": environment(),
    }
    write_record(run_dir / "run.json", record)
    write_text(run_dir / "summary.json", json.dumps(summary, indent=1) + "\n")


def _report(run_dir: epath.Path) -> None:
    try:
        write_report([run_dir], run_dir / "report.html")
    except Exception as error:  # Days of work must not end over a page.
        log.warning(f"report.html was not refreshed: {error!r}")
