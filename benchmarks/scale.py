"""Time, peak memory and compilations of the `annotate` stage, for some problems and for ten times as many."""

import multiprocessing
import resource
import shutil
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness
from labels import warm_start

from stepwiser_jax import pipeline
from stepwiser_jax.config import Config
from stepwiser_jax.runtime.process import tune_process
from stepwiser_jax.runtime.settings import load_settings


def annotate(config: str, tuned: Path, overrides: list[str], problems: int) -> dict[str, float]:
    """Runs in a process of its own. Seconds are those of a second pass, which compiles nothing."""
    tune_process()
    sizes = [
        f"annotate.problems={problems}",
        f"annotate.validation_problems={problems // 2}",
        "stages=[annotate]",
    ]
    figures: dict[str, float] = {}
    for _ in range(2):
        with tempfile.TemporaryDirectory() as run_dir:
            for stage in ("segment", "sft"):
                shutil.copytree(tuned / stage, Path(run_dir, stage))
            done = pipeline.run(load_settings(Config, config, [*overrides, *sizes, f"run_dir={run_dir}"]))
            figures["seconds"] = done["annotate"].summary["seconds"]
        figures.setdefault("compilations", harness.compiled["programs"])
        figures.setdefault("peak_memory", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return figures


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--config", default="demo")
    parser.add_argument(
        "--tuned", type=Path, help="a run of that config that has finished sft; default: the demo's"
    )
    parser.add_argument(
        "--problems", type=int, default=64, help="the smaller count; half as many again validate"
    )
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()

    def apart(function, *arguments):  # Only one process at a time may hold an accelerator.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(function, *arguments).result()

    tuned = options.tuned or apart(warm_start, harness.ROOT / "runs/bench", 0, "fixed")
    overrides = [f"annotate.shard_problems={options.problems}", *options.overrides]
    runs = [
        [apart(annotate, options.config, tuned, overrides, options.problems * times) for times in (1, 10)]
        for _ in range(options.runs)
    ]
    few, many = (
        {name: statistics.median(run[at][name] for run in runs) for name in runs[0][0]} for at in (0, 1)
    )
    harness.report(
        {"ratio": {name: many[name] / few[name] for name in few}, "few": few, "many": many}, options.json
    )


if __name__ == "__main__":
    main()
