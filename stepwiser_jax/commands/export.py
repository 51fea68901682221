"""The `export` command."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from stepwiser_jax.model import export as exporting
from stepwiser_jax.model.handles import Trained
from stepwiser_jax.report.card import model_card
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.mesh import MeshConfig, make_mesh
from stepwiser_jax.runtime.process import tune_process
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.stages.annotate.results import SPLITS
from stepwiser_jax.store.files import Row
from stepwiser_jax.store.runs import absolute, borrow, find_trained, is_run, whole

_STEPWISE = pa.schema(
    {
        "id": pa.string(),
        "prompt": pa.string(),
        "completions": pa.list_(pa.string()),
        "labels": pa.list_(pa.bool_()),
    }
    | dict.fromkeys(("q", "confidence"), pa.list_(pa.float64()))
)


def export(run_dir: str, out: str, dtype: str | None, labels: bool) -> None:
    target = exporting.check_target(out)
    if labels and dtype:
        raise UserError("--dtype is for a model's weights, not for --labels")
    _labels(run_dir, target) if labels else _model(run_dir, target, dtype or "float32")
    print(target)


def _model(source: str, target: Path, dtype: str) -> None:
    if not (trained := find_trained(source, "train_judge")):
        raise UserError(f"{source} is neither a run directory nor one of its stages, such as RUN_DIR/sft")
    tune_process()
    log.info(f"exporting {trained.path}")
    model, card = Trained(trained).load(make_mesh(MeshConfig())), Trained(trained).card
    exporting.export(model, card, model_card(trained, card), dtype, target)


def _labels(source: str, target: Path) -> None:
    labelled = borrow(source, "label") if is_run(source) else whole(absolute(source))
    if labelled.stage != "label":
        raise UserError(f"{source} holds no labels; name a run directory, or one of its label folders")
    log.info(f"exporting {labelled.path}")
    with exporting.appearing(target) as folder:
        for split in SPLITS:
            with pq.ParquetWriter(folder / f"{split}.parquet", _STEPWISE) as writer:
                for name in labelled.names(f"solutions-{split}"):
                    rows = list(map(_stepwise, labelled.table(name).to_pylist()))
                    writer.write_table(pa.Table.from_pylist(rows, _STEPWISE))


def _stepwise(row: Row) -> Row:
    """TRL needs a label for each step, so one that is only context joins the next, and the last ones are left out."""
    ends = [at + 1 for at, label in enumerate(row["labels"]) if label is not None]
    return {
        "id": f"{row['id']}-{row['index']}",
        "prompt": row["problem"],
        "completions": [
            "\n".join(row["chunks"][start:end]) for start, end in zip([0, *ends], ends, strict=False)
        ],
        **{key: [row[key][end - 1] for end in ends] for key in ("labels", "confidence")},
        "q": row["q"][: len(ends) + 1],
    }
