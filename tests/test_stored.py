"""Runs that earlier releases stored must keep opening. Never regenerate or edit tests/stored."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from stepwiser_jax import Judge

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("version", ["v1"])
def test_a_stored_run_is_found_finished_judges_as_it_did_and_can_be_continued(version, command, tmp_path):
    run_dir = shutil.copytree(STORED / version, tmp_path / "run")
    summary = json.loads((run_dir / "summary.json").read_text())
    (config := tmp_path / "config.yaml").write_text(
        json.dumps(json.loads((run_dir / "run.json").read_text())["config"])
    )
    status, _, err = command("--config", config, f"run_dir={run_dir}")
    assert (status, err.count("already finished")) == (0, 7)
    assert json.loads((run_dir / "summary.json").read_text()) == summary

    [example] = pq.read_table(next(run_dir.glob("evaluate/*/example.parquet"))).to_pylist()
    steps = Judge.load(run_dir).judge(example["problem"], example["chunks"])["steps"]
    assert steps == [pytest.approx(step, abs=1e-4) for step in example["steps"]]

    next(run_dir.glob("train_judge/*/done.json")).unlink()  # Restores the optimiser and the data position.
    changes = ["--stages", "annotate,label", "annotate.rollouts=2", "label.rule=abs_q"]
    for words in [], changes:
        assert command("--config", config, f"run_dir={run_dir}", *words)[0] == 0
    assert len(list(run_dir.glob("samples/*"))) == 1
