"""The problems that a judge was trained on, to look for among a benchmark's."""

from stepwiser_jax.data.problems import read_problem_ids
from stepwiser_jax.store.runs import borrow, is_run, read_run
from stepwiser_jax.tasks.task import problem_id


def problems_seen(source: str) -> set[str]:
    """The ids of the problems in a data set, or of those that a run's judge and its policy were trained on."""
    if not is_run(source):
        return read_problem_ids(source)
    stages = {"segment", "label"} & read_run(source)["offered"].keys()
    return {problem_id(row["problem"]) for stage in stages for row in borrow(source, stage).rows("solutions")}
