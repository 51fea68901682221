"""What adaptive rollouts save on the demo, and what they cost in label agreement and in the judge's F1.

Each variant starts from the seed's warm start with no stored samples, so its `annotate` pays for all it draws.
"""

import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

import harness

from stepwiser_jax import pipeline
from stepwiser_jax.config import Config
from stepwiser_jax.runtime.process import tune_process
from stepwiser_jax.runtime.settings import load_settings
from stepwiser_jax.store.folders import Folder

RULES = ("rel_ratio", "abs_q", "rel_effective")
PLAIN = ("task.chains.misconception_rate=0", "train_judge.teach_verdicts=false")


def run(run_dir: Path, stages: str, *overrides: str) -> dict[str, Folder]:
    return pipeline.run(
        load_settings(Config, "demo", [f"run_dir={run_dir}", f"stages=[{stages}]", *PLAIN, *overrides])
    )


def warm_start(root: Path, seed: int, variant: str) -> Path:
    """A run directory that holds the seed's `segment` and `sft`, and whatever this variant has done since."""
    run(fixed := root / f"seed{seed}-fixed", "segment, sft", f"seed={seed}")
    if not (run_dir := root / f"seed{seed}-{variant}").exists():
        for stage in ("segment", "sft"):
            shutil.copytree(fixed / stage, run_dir / stage)
    return run_dir


def measure(root: Path, seed: int, rule: str, adaptive: bool) -> dict[str, Any]:
    stages = "annotate, label" + (", train_judge, evaluate" if rule == "rel_ratio" else "")
    run_dir = warm_start(root, seed, rule if adaptive else "fixed")
    done = run(run_dir, stages, f"seed={seed}", f"label.rule={rule}", f"annotate.adaptive={adaptive}")
    figures = {
        "tokens": done["annotate"].summary["rollout_tokens"],
        "agreement": done["label"].summary["agreement"],
        "labels": [row["labels"] for row in done["label"].rows("solutions")],
    }
    if rule == "rel_ratio":
        figures["f1"] = done["evaluate"].summary["f1"]
        figures["annotate_seconds"] = done["annotate"].summary["seconds"]
        figures["seconds"] = sum(
            done[stage].summary["seconds"] for stage in ("annotate", "label", "train_judge")
        )
    return figures


def compare(root: Path, seeds: range, rule: str) -> dict[str, Any]:
    fixed, adaptive = ([measure(root, seed, rule, adaptive) for seed in seeds] for adaptive in (False, True))
    pairs = list(zip(fixed, adaptive, strict=True))
    return {
        "times_fewer_tokens": [a["tokens"] / b["tokens"] for a, b in pairs],
        "solutions_labelled_alike": fmean(
            x == y for a, b in pairs for x, y in zip(a["labels"], b["labels"], strict=True)
        ),
        **{
            name: {"fixed": [a[name] for a in fixed], "adaptive": [b[name] for b in adaptive]}
            for name in fixed[0]
            if name not in ("labels", "tokens")
        },
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--root", type=Path, default=harness.ROOT / "runs/bench", help="finished work here is reused"
    )
    options = parser.parse_args()
    tune_process()
    run(warm_start(options.root, 0, "compile"), "annotate", "annotate.adaptive=true")  # Off every clock.
    harness.report({rule: compare(options.root, range(options.runs), rule) for rule in RULES}, options.json)


if __name__ == "__main__":
    main()
