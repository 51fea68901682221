"""The commands that take a config."""

import itertools
import json
import sys

import jax
from ruamel.yaml import YAML

from stepwiser_jax import pipeline
from stepwiser_jax.config import Config
from stepwiser_jax.planning import check as preflight
from stepwiser_jax.planning import plan as planning
from stepwiser_jax.report.text import describe_plan, describe_run
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.process import start_host
from stepwiser_jax.runtime.settings import PACKAGED, load_settings
from stepwiser_jax.status import status as find_status


def run(config: str, stages: str | None, overrides: list[str], redo: str | None) -> None:
    settings = _settings(config, stages, overrides)
    start_host()
    finished = pipeline.run(settings, redo)
    hosts.on_first(lambda: print(describe_run(finished)))


def status(config: str, stages: str | None, overrides: list[str], as_json: bool) -> None:
    jax.config.update("jax_platforms", "cpu")  # The run itself may hold the chips.
    rows = find_status(_settings(config, stages, overrides))
    lines = ("{stage:<14}{state:<10}{why}".format(**row).rstrip() for row in rows)
    print(json.dumps({"stages": rows}) if as_json else "\n".join(lines))


def _settings(config: str, stages: str | None, overrides: list[str]) -> Config:
    chosen = (
        [] if stages is None else [f"stages={json.dumps([stage.strip() for stage in stages.split(',')])}"]
    )
    return load_settings(Config, config, overrides + chosen)


def plan(config: str, overrides: list[str], topology: str, as_json: bool) -> None:
    report = planning.plan(load_settings(Config, config, overrides), topology)
    print(json.dumps(report) if as_json else describe_plan(report))


def check(config: str, overrides: list[str]) -> None:
    settings = load_settings(Config, config, overrides)
    start_host()
    preflight.check(settings, lambda line: hosts.on_first(lambda: print(line, flush=True)))


def configs(config: str | None, overrides: list[str]) -> None:
    if config is None:
        for path in sorted(PACKAGED.glob("*.yaml")):
            about = itertools.takewhile(
                lambda line: line.startswith("# "), path.read_text("utf-8").splitlines()
            )
            print(f"{path.stem:<20}{' '.join(line[2:] for line in about).partition('. ')[0].rstrip('.')}")
        return
    writer = YAML(pure=True)
    writer.width = 120
    writer.dump(load_settings(Config, config, overrides).model_dump(mode="json"), sys.stdout)
