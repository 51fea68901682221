"""A run as the report reads it, finished or not."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from etils import epath

from stepwiser_jax.store.files import Row
from stepwiser_jax.store.folders import STORES, Folder
from stepwiser_jax.store.runs import locate, read_run


@dataclass(frozen=True)
class Run:
    name: str
    record: dict[str, Any]
    folders: dict[str, Folder]
    """Of the stages that have started with the run's latest settings."""

    @classmethod
    def open(cls, run_dir: epath.Path, name: str) -> "Run":
        record = read_run(run_dir)
        opened = {
            stage: Folder.open(locate(run_dir, record, place)) for stage, place in record["stages"].items()
        }
        return cls(
            name,
            record,
            {stage: folder for stage, folder in opened.items() if folder and stage not in STORES},
        )

    @cached_property
    def summaries(self) -> dict[str, dict[str, Any]]:
        """Of the finished stages."""
        return {stage: folder.summary for stage, folder in self.folders.items() if folder.finished}

    @cached_property
    def metrics(self) -> dict[str, list[Row]]:
        paths = {stage: folder.path / "metrics.jsonl" for stage, folder in self.folders.items()}
        return {
            stage: list(map(json.loads, path.read_text().splitlines()))
            for stage, path in paths.items()
            if path.exists()
        }

    def spent(self, stage: str) -> dict[str, Any]:
        """`seconds` and `tokens`, if it has started."""
        record = self.folders[stage].record if stage in self.folders else {}
        return record if "seconds" in record else {}
