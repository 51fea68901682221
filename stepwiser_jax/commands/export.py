"""The `export` command."""

from stepwiser_jax.model import export as exporting
from stepwiser_jax.model.handles import Trained
from stepwiser_jax.report.card import model_card
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.mesh import MeshConfig, make_mesh
from stepwiser_jax.runtime.process import tune_process
from stepwiser_jax.store.runs import find_trained


def export(run_dir: str, out: str, dtype: str) -> None:
    target = exporting.check_target(out)
    if not (trained := find_trained(run_dir, "train_judge")):
        raise UserError(f"{run_dir} is neither a run directory nor one of its stages, such as RUN_DIR/sft")
    tune_process()
    handle = Trained(trained)
    exporting.export(
        handle.load(make_mesh(MeshConfig())), handle.card, model_card(trained, handle.card), dtype, target
    )
    print(target)
