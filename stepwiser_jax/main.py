"""The command line: arguments in, one call out."""

import argparse
import math
import os
import sys
import traceback
from collections.abc import Sequence

from stepwiser_jax.runtime.errors import Preempted, UserError

_EXAMPLES = """\
other commands (each has its own --help):
  stepwiser judge --judge runs/demo solutions.jsonl
  stepwiser evaluate --data processbench/ --judge runs/demo
  stepwiser compare runs/first runs/second
  stepwiser plan --config qwen2.5_7b --topology v5e-64
  stepwiser check --config qwen2.5_7b run_dir=gs://bucket/run

examples:
  stepwiser --config demo
  stepwiser --config demo --stages label,train_judge label.rule=abs_q
"""
_JUDGE = "a run directory, a Hugging Face model folder or a Hub id"


def _run_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stepwiser",
        description="Train and use step-level judges. Runs a config's stages in order, resuming finished work.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--stages", help="run only these, separated by commas")
    return _with_config(parser)


def _plan_parser() -> argparse.ArgumentParser:
    parser = _parser(
        "plan", "Compile a config for a TPU slice, with no TPU: will it fit, and what will it cost?"
    )
    parser.add_argument("--topology", required=True, help="such as v5e-64, v6e-16 or v5p-32")
    return _with_config(_with_json(parser))


def _check_parser() -> argparse.ArgumentParser:
    return _with_config(_parser("check", "Try the devices, storage, data and model that a config needs."))


def _parser(name: str, description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(prog=f"stepwiser {name}", description=description, allow_abbrev=False)


def _with_config(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--config", required=True, help="a YAML file, or a packaged config such as demo")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key.sub=value", help="changes to the config"
    )
    return parser


def _judge_parser() -> argparse.ArgumentParser:
    parser = _judging_parser("judge", "Judge every step of each solution, and print JSON Lines.")
    parser.add_argument("--judge", required=True, help=_JUDGE)
    parser.add_argument("--paths", action="store_true", help="add each solution's path scores")
    parser.add_argument("file", help="rows with `problem`, and `steps` or a `solution` to split")
    return parser


def _evaluate_parser() -> argparse.ArgumentParser:
    parser = _judging_parser("evaluate", "Score a judge, or its predictions, by ProcessBench's metric.")
    parser.add_argument("--data", required=True, help="a ProcessBench file, or a folder of subsets")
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
    return _with_json(parser)


def _compare_parser() -> argparse.ArgumentParser:
    parser = _parser(
        "compare", "The difference in F1 between two judges on the same items, with its interval."
    )
    for name in ("first", "second"):
        parser.add_argument(name, help="a file of predictions, or a run that has finished evaluate")
    parser.add_argument("--data", help="the benchmark, if the predictions don't hold its labels")
    return _with_json(parser)


def _with_json(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")
    return parser


def _judging_parser(name: str, description: str) -> argparse.ArgumentParser:
    def temperature(text: str) -> float:
        if not 0 <= float(text) < math.inf:
            raise argparse.ArgumentTypeError("must be 0 or more")
        return float(text)

    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be 1 or more")
        return int(text)

    parser = _parser(name, description)
    parser.add_argument(
        "--temperature", type=temperature, default=0.0, help="the judge's; 0, greedy, by default"
    )
    parser.add_argument("--seed", type=int, default=0, help="for a temperature above 0")
    parser.add_argument(
        "--votes", type=count, default=1, help="judge each step this often, and take the majority"
    )
    parser.add_argument("--template", help="your own prompt: a .jinja file, or its text")
    parser.add_argument("--force-verdict", action="store_true", help="open the verdict's box for the model")
    parser.add_argument("--max-tokens", type=count, help="of one reply")
    return parser


_COMMANDS = {
    "judge": _judge_parser,
    "evaluate": _evaluate_parser,
    "compare": _compare_parser,
    "plan": _plan_parser,
    "check": _check_parser,
}


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    name = words.pop(0) if words and words[0] in _COMMANDS else "run"
    options = _COMMANDS.get(name, _run_parser)().parse_intermixed_args(words)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would warn that PyTorch is missing.
    # Only now, so that --help and usage errors don't wait for JAX.
    from stepwiser_jax import commands
    from stepwiser_jax.runtime import hosts
    from stepwiser_jax.runtime.progress import log_to_stderr

    def fail(status: int, message: str) -> int:
        print(message, file=sys.stderr)
        hosts.abandon(status, message)
        return status

    log_to_stderr()
    try:
        getattr(commands, name)(**vars(options))
    except UserError as error:
        return fail(2, f"error: {error}")
    except Preempted as error:
        return fail(143, f"stopped by SIGTERM: {error}")
    except KeyboardInterrupt:
        return fail(130, "interrupted")
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if hosts.count() == 1:
            raise
        traceback.print_exc()
        return fail(1, f"error: this host or another has failed ({error!r:.300}); the same command resumes")
    return 0


if __name__ == "__main__":
    sys.exit(main())
