"""The commands that take a config."""

import json

from stepwiser_jax import pipeline
from stepwiser_jax.config import Config
from stepwiser_jax.planning import check as preflight
from stepwiser_jax.planning import plan as planning
from stepwiser_jax.report.text import describe_plan, describe_run
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.process import tune_process
from stepwiser_jax.runtime.settings import load_settings


def run(config: str, stages: str | None, overrides: list[str]) -> None:
    chosen = (
        [] if stages is None else [f"stages={json.dumps([stage.strip() for stage in stages.split(',')])}"]
    )
    settings = load_settings(Config, config, overrides + chosen)
    hosts.connect()
    tune_process()
    finished = pipeline.run(settings)
    hosts.on_first(lambda: print(describe_run(finished)))


def plan(config: str, overrides: list[str], topology: str, as_json: bool) -> None:
    report = planning.plan(load_settings(Config, config, overrides), topology)
    print(json.dumps(report) if as_json else describe_plan(report))


def check(config: str, overrides: list[str]) -> None:
    settings = load_settings(Config, config, overrides)
    hosts.connect()
    tune_process()
    preflight.check(settings, lambda line: hosts.on_first(lambda: print(line, flush=True)))
