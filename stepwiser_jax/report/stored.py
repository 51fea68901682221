"""A run as the report reads it, finished or not."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from etils import epath

from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.store.files import Row, read_record
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.store.runs import is_run, open_folder


@dataclass(frozen=True)
class Run:
    name: str
    record: dict[str, Any]
    folders: dict[str, Folder]
    """Of the stages that have started with the run's latest settings."""

    @classmethod
    def open(cls, run_dir: epath.Path, name: str) -> "Run":
        if not is_run(run_dir):
            raise UserError(f"{run_dir} is not a run directory: it has no run.json")
        record = read_record(run_dir / "run.json")
        paths = {
            stage: epath.Path(record.get("borrowed", {}).get(stage, run_dir)) / place
            for stage, place in record["stages"].items()
        }
        return cls(
            name,
            record,
            {stage: open_folder(path) for stage, path in paths.items() if (path / "stage.json").exists()},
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
        """`seconds` and, unless the first release stored it, `tokens`."""
        return read_record(self.folders[stage].path / "stage.json") if stage in self.folders else {}
