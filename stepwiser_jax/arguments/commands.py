"""Each command's arguments."""

from argparse import ArgumentParser
from importlib import metadata
from typing import get_args

from stepwiser_jax.arguments.shared import (
    JUDGE,
    add_config,
    add_fields,
    add_json,
    add_judge_options,
    add_judge_source,
    add_task,
    add_threshold,
    count,
    counts,
    number,
    port,
    temperature,
)
from stepwiser_jax.method.paths import PathScore
from stepwiser_jax.tasks.maths import CHECK_SECONDS

_SCORED_FIELDS = ("problem", "steps", "response", "solution", "label", "id", "first_error", "step_scores")


def run(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--version", action="version", version=f"stepwiser-jax {metadata.version('stepwiser-jax')}"
    )
    add_config(parser)
    parser.add_argument("--stages", help="run only these, separated by commas")
    parser.add_argument(
        "--redo",
        metavar="STAGE",
        help="run it again, and those that rest on it; `samples` or `critiques` draws those again",
    )


def status(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--stages", help="show only these, separated by commas")
    add_json(parser)


def clean(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir")
    parser.add_argument(
        "folders",
        nargs="*",
        default=[],
        metavar="STAGE[/NAME]",
        help="unused rollouts or checkpoints to remove too",
    )
    parser.add_argument("--yes", action="store_true", help="remove them; without it, they are only listed")


def label(parser: ArgumentParser) -> None:
    parser.add_argument("--policy", required=True, help=f"what draws the rollouts: {JUDGE}, or RUN_DIR/STAGE")
    parser.add_argument("file", help="rows with `problem`, `answer`, and `steps` or a `response` to split")
    parser.add_argument(
        "--rollouts", type=count, default=16, help="from the start and after each step; %(default)s"
    )
    parser.add_argument(
        "--max-tokens", type=count, default=2048, help="of a solution with its rollout; %(default)s"
    )
    parser.add_argument("--rule", choices=("abs_q", "rel_ratio", "rel_effective"), help="rel_ratio")
    parser.add_argument("--gamma", type=number, help="for rel_ratio; 0.7")
    parser.add_argument("--alpha", type=number, help="for rel_effective; 0.8")
    parser.add_argument("--temperature", type=temperature, default=1.0, help="the policy's; 1")
    parser.add_argument("--seed", type=int, default=0)
    add_task(parser)
    add_fields(parser, "problem", "answer", "steps", "response")


def plan(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--topology", required=True, help="such as v5e-64, v6e-16 or v5p-32")
    add_json(parser)


def judge(parser: ArgumentParser) -> None:
    parser.add_argument("--judge", required=True, help=JUDGE)
    parser.add_argument("--paths", action="store_true", help="add each solution's path scores")
    parser.add_argument("file", help="rows with `problem`, and `steps` or a `solution` to split")
    add_fields(parser, "problem", "steps", "response", "solution", "id")
    add_threshold(parser)
    add_judge_options(parser)


def evaluate(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data", required=True, help="ProcessBench, PRMBench or BIG-Bench Mistake: a file, or a folder"
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--judge", help=JUDGE)
    source.add_argument("--predictions", help="rows with `id`, and `first_error` or `step_scores`")
    parser.add_argument("--save", metavar="FILE", help="write each item's judgment here, as JSON Lines")
    parser.add_argument(
        "--trained-on",
        action="append",
        default=[],
        metavar="PATH",
        help="a data set or a run whose problems are looked for among the items; can be repeated",
    )
    add_fields(parser, *_SCORED_FIELDS)
    add_threshold(parser)
    add_json(parser)
    add_judge_options(parser)


def compare(parser: ArgumentParser) -> None:
    for name in ("first", "second"):
        parser.add_argument(name, help="a file of predictions, or a run that has finished evaluate")
    parser.add_argument("--data", help="the benchmark, if the predictions don't hold its labels")
    add_fields(parser, *_SCORED_FIELDS)
    add_json(parser)


def solve(parser: ArgumentParser) -> None:
    parser.add_argument("problem", nargs="?", help="its text")
    parser.add_argument("--file", help="problems, in place of one; any that have an answer are graded")
    parser.add_argument("--judge", help=JUDGE)
    parser.add_argument("--policy", help="likewise, or RUN_DIR/STAGE; by default, that of the judge's run")
    parser.add_argument(
        "--method", help="chunk_reset (the default), beam, best_of_n, weighted_vote, majority or plain"
    )
    parser.add_argument(
        "--size", type=count, help="attempts at a chunk, candidates at a step, or whole solutions; 5"
    )
    parser.add_argument("--path-score", choices=get_args(PathScore), help="what ranks paths; min")
    parser.add_argument("--temperature", type=temperature, help="the policy's; 1")
    parser.add_argument("--max-tokens", type=count, help="of a solution; 2048")
    parser.add_argument("--seed", type=int)
    add_task(parser)
    add_fields(parser, "problem", "answer")
    parser.add_argument("--quiet", action="store_true", help="don't show chunks being accepted and rejected")
    add_judge_source(parser)


def select(parser: ArgumentParser) -> None:
    parser.add_argument("--judge", required=True, help=JUDGE)
    parser.add_argument("file", help="rows as for `judge`; those that pose the same problem compete")
    parser.add_argument("--by", choices=get_args(PathScore), default="min", help="the path score; min")
    parser.add_argument("--top", type=count, help="keep this many solutions of each problem")
    parser.add_argument("--min-score", type=number, help="keep those that score at least this")
    parser.add_argument("--correct", action="store_true", help="keep those that reach the row's `answer`")
    parser.add_argument(
        "--chat", action="store_true", help="print `messages` in place of the row's own fields"
    )
    add_task(parser)
    add_fields(parser, "problem", "steps", "response", "solution", "answer", "id")
    add_judge_options(parser)


def rerank(parser: ArgumentParser) -> None:
    parser.add_argument("file", help="rows with `problem`, `answer`, and a response or a list of them")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--judge", help=JUDGE)
    source.add_argument("--scores", metavar="FIELD", help="holds each sample's score, or those of its steps")
    grader = parser.add_mutually_exclusive_group()
    grader.add_argument(
        "--grades",
        metavar="FIELD",
        help="says which are correct; by default `is_correct`, `correct` or `score`",
    )
    grader.add_argument(
        "--regrade", action="store_true", help="go by the checker, even if the file has grades"
    )
    parser.add_argument("--by", choices=get_args(PathScore), help="the path score; min")
    parser.add_argument(
        "--sizes", type=counts, metavar="N,N", help="powers of 2 up to a problem's samples, by default"
    )
    add_task(parser)
    add_fields(parser, "problem", "answer", "steps", "response", "solution")
    add_json(parser)
    add_judge_options(parser)


def serve(parser: ArgumentParser) -> None:
    parser.add_argument("--judge", required=True, help=JUDGE)
    parser.add_argument("--port", type=port, default=8000, help="0 takes any that is free; %(default)s")
    parser.add_argument(
        "--host", default="127.0.0.1", help="any but loopback needs a key in STEPWISER_SERVE_KEY; %(default)s"
    )
    parser.add_argument("--queue", type=count, default=16384, help="solutions that may wait; %(default)s")
    parser.add_argument("--max-request-mb", type=count, default=16, metavar="MB", help="%(default)s")
    parser.add_argument("--by", choices=get_args(PathScore), default="min", help="a reward's path score; min")
    parser.add_argument(
        "--unjudged", type=number, metavar="REWARD", help="for a completion that can't be judged; null"
    )
    add_threshold(parser)
    add_judge_options(parser)


def export(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run_dir", help="for its judge; RUN_DIR/sft, RUN_DIR/select or RUN_DIR/train_policy for a policy"
    )
    parser.add_argument("out", help="a new folder")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="of the weights; float32")
    parser.add_argument(
        "--labels", action="store_true", help="write the run's labels, in TRL's stepwise format"
    )


def data(parser: ArgumentParser) -> None:
    parser.add_argument("file", help="or a folder, a glob, hf:owner/name[/path] or tfds:NAME")
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATH",
        help="a test set whose problems are dropped; can be repeated",
    )
    parser.add_argument(
        "--dropped",
        action="store_true",
        help="print the dropped rows, with the reasons, in place of the rest",
    )
    add_fields(parser, "problem", "answer", "solution")


def grade(parser: ArgumentParser) -> None:
    parser.add_argument("file", help="rows with `answer` and `response`")
    parser.add_argument("--seconds", type=count, default=CHECK_SECONDS, help="for one answer; %(default)g")
    add_fields(parser, "answer", "response", "problem")


def report(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run_dirs", nargs="+", metavar="RUN_DIR", help="finished or in progress; several are compared"
    )
    parser.add_argument(
        "--out", metavar="FILE", help="RUN_DIR/report.html by default, or for several runs comparison.html"
    )


def configs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", nargs="?", help="a packaged config or a YAML file, to print with every key resolved"
    )
    parser.add_argument("overrides", nargs="*", default=[], metavar="key.sub=value", help="changes to it")
