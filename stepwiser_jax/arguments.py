"""Each command's arguments. Nothing slow is imported here, so that --help answers at once."""

import argparse
import math
from argparse import ArgumentParser
from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple, get_args

from stepwiser_jax.method.paths import PathScore
from stepwiser_jax.tasks.maths import CHECK_SECONDS

_JUDGE = "a run directory, an export or other model folder, or a Hub id"
_SCORED_FIELDS = ("problem", "steps", "response", "solution", "label", "id", "first_error", "step_scores")


class Command(NamedTuple):
    module: str
    """In `commands`. Its function has the command's name, and takes the arguments."""
    purpose: str
    example: str
    add_arguments: Callable[[ArgumentParser], None]


def parser_of(name: str) -> ArgumentParser:
    command = COMMANDS[name]
    others = "".join(f"  {other:<10}{each.purpose}\n" for other, each in COMMANDS.items() if other != "run")
    parser = ArgumentParser(
        prog="stepwiser" if name == "run" else f"stepwiser {name}",
        description=command.purpose,
        epilog=(f"commands, each with its own --help:\n{others}\n" if name == "run" else "")
        + "examples:\n"
        + "".join(f"  stepwiser {line}\n" for line in command.example.splitlines()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    return parser


def _run(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--version", action="version", version=f"stepwiser-jax {metadata.version('stepwiser-jax')}"
    )
    _config(parser)
    parser.add_argument("--stages", help="run only these, separated by commas")
    parser.add_argument(
        "--redo",
        metavar="STAGE",
        help="run it again, and those that rest on it; `samples` or `critiques` draws those again",
    )


def _status(parser: ArgumentParser) -> None:
    _config(parser)
    parser.add_argument("--stages", help="show only these, separated by commas")
    _json(parser)


def _clean(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir")
    parser.add_argument(
        "folders",
        nargs="*",
        default=[],
        metavar="STAGE[/NAME]",
        help="unused rollouts or checkpoints to remove too",
    )
    parser.add_argument("--yes", action="store_true", help="remove them; without it, they are only listed")


def _label(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--policy", required=True, help=f"what draws the rollouts: {_JUDGE}, or RUN_DIR/STAGE"
    )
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
    _task(parser)
    _fields(parser, "problem", "answer", "steps", "response")


def _plan(parser: ArgumentParser) -> None:
    _config(parser)
    parser.add_argument("--topology", required=True, help="such as v5e-64, v6e-16 or v5p-32")
    _json(parser)


def _judge(parser: ArgumentParser) -> None:
    parser.add_argument("--judge", required=True, help=_JUDGE)
    parser.add_argument("--paths", action="store_true", help="add each solution's path scores")
    parser.add_argument("file", help="rows with `problem`, and `steps` or a `solution` to split")
    _fields(parser, "problem", "steps", "response", "solution", "id")
    _threshold(parser)
    _judge_options(parser)


def _evaluate(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data", required=True, help="ProcessBench, PRMBench or BIG-Bench Mistake: a file, or a folder"
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--judge", help=_JUDGE)
    source.add_argument("--predictions", help="rows with `id`, and `first_error` or `step_scores`")
    parser.add_argument("--save", metavar="FILE", help="write each item's judgment here, as JSON Lines")
    parser.add_argument(
        "--trained-on",
        action="append",
        default=[],
        metavar="PATH",
        help="a data set or a run whose problems are looked for among the items; can be repeated",
    )
    _fields(parser, *_SCORED_FIELDS)
    _threshold(parser)
    _json(parser)
    _judge_options(parser)


def _compare(parser: ArgumentParser) -> None:
    for name in ("first", "second"):
        parser.add_argument(name, help="a file of predictions, or a run that has finished evaluate")
    parser.add_argument("--data", help="the benchmark, if the predictions don't hold its labels")
    _fields(parser, *_SCORED_FIELDS)
    _json(parser)


def _solve(parser: ArgumentParser) -> None:
    parser.add_argument("problem", nargs="?", help="its text")
    parser.add_argument("--file", help="problems, in place of one; any that have an answer are graded")
    parser.add_argument("--judge", help=_JUDGE)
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
    _task(parser)
    _fields(parser, "problem", "answer")
    parser.add_argument("--quiet", action="store_true", help="don't show chunks being accepted and rejected")


def _select(parser: ArgumentParser) -> None:
    parser.add_argument("--judge", required=True, help=_JUDGE)
    parser.add_argument("file", help="rows as for `judge`; those that pose the same problem compete")
    parser.add_argument("--by", choices=get_args(PathScore), default="min", help="the path score; min")
    parser.add_argument("--top", type=count, help="keep this many solutions of each problem")
    parser.add_argument("--min-score", type=number, help="keep those that score at least this")
    parser.add_argument("--correct", action="store_true", help="keep those that reach the row's `answer`")
    parser.add_argument(
        "--chat", action="store_true", help="print `messages` in place of the row's own fields"
    )
    _task(parser)
    _fields(parser, "problem", "steps", "response", "solution", "answer", "id")
    _judge_options(parser)


def _export(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run_dir", help="for its judge; RUN_DIR/sft, RUN_DIR/select or RUN_DIR/train_policy for a policy"
    )
    parser.add_argument("out", help="a new folder")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="of the weights; float32")
    parser.add_argument(
        "--labels", action="store_true", help="write the run's labels, in TRL's stepwise format"
    )


def _data(parser: ArgumentParser) -> None:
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
    _fields(parser, "problem", "answer", "solution")


def _grade(parser: ArgumentParser) -> None:
    parser.add_argument("file", help="rows with `answer` and `response`")
    parser.add_argument("--seconds", type=count, default=CHECK_SECONDS, help="for one answer; %(default)g")
    _fields(parser, "answer", "response", "problem")


def _report(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run_dirs", nargs="+", metavar="RUN_DIR", help="finished or in progress; several are compared"
    )
    parser.add_argument(
        "--out", metavar="FILE", help="RUN_DIR/report.html by default, or for several runs comparison.html"
    )


def _configs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", nargs="?", help="a packaged config or a YAML file, to print with every key resolved"
    )
    parser.add_argument("overrides", nargs="*", default=[], metavar="key.sub=value", help="changes to it")


def _fields(parser: ArgumentParser, *names: str) -> None:
    def field(text: str) -> tuple[str, str]:
        ours, _, theirs = text.partition("=")
        if ours not in names or not theirs:
            raise argparse.ArgumentTypeError(
                f"must look like {' or '.join(f'{name}=NAME' for name in names)}"
            )
        return ours, theirs

    about = f"the file's own name for {', '.join(names)}; can be repeated"
    parser.add_argument(
        "--field",
        dest="fields",
        type=field,
        action="append",
        default=[],
        metavar=f"{names[0]}=NAME",
        help=about,
    )


def _config(parser: ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a YAML file, or a packaged config such as demo")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key.sub=value", help="changes to the config"
    )


def _task(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--task",
        metavar="FILE.py:NAME",
        help="the task that checks answers; by default the run's, or else maths",
    )


def _json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")


def _threshold(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--threshold", type=chance, help="a step that scores under it is wrong, whatever the judge's verdict"
    )


def _judge_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("how the judge is prompted")
    group.add_argument("--temperature", type=temperature, default=0.0, help="0, greedy, by default")
    group.add_argument("--seed", type=int, default=0, help="for a temperature above 0")
    group.add_argument(
        "--votes", type=count, default=1, help="judge each step this often, and take the majority"
    )
    group.add_argument("--template", help="your own prompt: a .jinja file, or its text")
    group.add_argument(
        "--force-verdict",
        action="store_true",
        help="open the verdict's box in every reply, and not only where there is none",
    )
    group.add_argument("--max-tokens", type=count, help="of one reply")


def number(text: str) -> float:
    if not math.isfinite(float(text)):
        raise argparse.ArgumentTypeError("must be finite")
    return float(text)


def temperature(text: str) -> float:
    if number(text) < 0:
        raise argparse.ArgumentTypeError("must be 0 or more")
    return float(text)


def chance(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be from 0 to 1")
    return float(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


COMMANDS = {
    "run": Command(
        "run",
        "Train and use step-level judges. Runs a config's stages in order, resuming finished work.",
        "--config demo\n--config demo --stages label,train_judge label.rule=abs_q\n"
        "judge --judge runs/demo solutions.jsonl",
        _run,
    ),
    "status": Command(
        "run", "Say what a config's run would do, and why.", "status --config demo label.rule=abs_q", _status
    ),
    "clean": Command(
        "clean",
        "List or remove the folders that a run's latest config doesn't use.",
        "clean runs/demo\nclean runs/demo train_judge --yes",
        _clean,
    ),
    "label": Command(
        "label",
        "Label each step of your solutions by Monte Carlo rollouts, and print JSON Lines.",
        "label --policy HuggingFaceTB/SmolLM2-1.7B-Instruct --rollouts 4 solutions.jsonl",
        _label,
    ),
    "judge": Command(
        "judge",
        "Judge every step of each solution, and print JSON Lines.",
        "judge --judge runs/demo solutions.jsonl",
        _judge,
    ),
    "evaluate": Command(
        "judge",
        "Score a judge, or its predictions, by ProcessBench's metric.",
        "evaluate --data processbench/ --judge runs/demo",
        _evaluate,
    ),
    "compare": Command(
        "judge",
        "Give two judges' difference in F1, with its paired interval.",
        "compare runs/first runs/second",
        _compare,
    ),
    "solve": Command(
        "solve",
        "Solve problems with a judge's guidance, and watch the search.",
        "solve --judge runs/demo '3+4*2'",
        _solve,
    ),
    "select": Command(
        "select",
        "Rank or filter your solutions by a judge's scores.",
        "select --judge runs/demo solutions.jsonl --top 1 --chat",
        _select,
    ),
    "export": Command(
        "export",
        "Write a judge or a policy as a Hugging Face folder, or a run's labels.",
        "export runs/demo my-judge\nexport runs/demo my-labels --labels",
        _export,
    ),
    "report": Command(
        "report",
        "Write a run's report as one HTML file, or compare runs.",
        "report runs/demo\nreport runs/demo runs/abs_q",
        _report,
    ),
    "configs": Command(
        "run",
        "List the packaged configs, or print one resolved.",
        "configs\nconfigs qwen2.5_7b label.rule=abs_q",
        _configs,
    ),
    "data": Command(
        "data",
        "Show how a problem file is read, and what is dropped.",
        "data problems.csv\ndata problems.csv --field problem=Task --dropped",
        _data,
    ),
    "grade": Command("data", "Check each response's final answer.", "grade responses.jsonl", _grade),
    "plan": Command(
        "run",
        "Compile a config for an absent TPU slice: will it fit, and at what cost?",
        "plan --config qwen2.5_7b --topology v5e-64",
        _plan,
    ),
    "check": Command(
        "run",
        "Try the devices, storage, data and model that a config needs.",
        "check --config qwen2.5_7b run_dir=gs://bucket/run",
        _config,
    ),
}
