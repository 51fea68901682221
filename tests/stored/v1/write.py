"""Stores one run of each kind in the current folder, with the release that is installed."""

import contextlib
import shutil
from pathlib import Path
from unittest import mock

from stepwiser_jax.runtime.store import Folder

from stepwiser_jax.main import main


def run(name, *words):
    assert main(["--config", "config.yaml", f"run_dir={name}", *words]) == 0


def write_until_killed(folder, name, rows, write=Folder.write):
    """The kill comes once the second shard's rollouts are stored, and before the shard itself is."""
    if name == "train-000-00001":
        raise KeyboardInterrupt
    write(folder, name, rows)


run("finished", "--stages", "segment,sft,annotate,label,train_judge,evaluate,search,select,train_policy")

for stage in "segment", "sft":
    shutil.copytree(f"finished/{stage}", f"killed/{stage}")
with mock.patch.object(Folder, "write", write_until_killed):
    assert main(["--config", "config.yaml", "run_dir=killed"]) == 130

own_task = ["task.chains=null", "task.custom=own_task.py:Sums"]
run("borrower", "reuse.policy=finished", *own_task, "--stages", "annotate,label")
judged = ["reuse.annotations=finished", "--stages", "label,train_judge,evaluate"]
run("lora", "train_judge.lora.rank=2", "train_judge.learning_rate=1e-2", *judged)
run("classifier", "judge.kind=classifier", "train_judge.learning_rate=1e-2", *judged)

exports = {"judge": "finished", "policy": "finished/train_policy", "lora": "lora", "classifier": "classifier"}
for name, source in exports.items():
    assert main(["export", source, f"exports/{name}"]) == 0
for name in "finished", "lora", "classifier":
    with open(f"{name}.judged.jsonl", "w") as file, contextlib.redirect_stdout(file):
        assert main(["judge", "--judge", name, "solutions.jsonl"]) == 0
for report in Path().glob("*/report.html"):
    report.unlink()
