"""The `export` command."""

from stepwiser_jax.judging.loading import CARD
from stepwiser_jax.model import export as exporting
from stepwiser_jax.report.card import model_card
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.mesh import MeshConfig, make_mesh
from stepwiser_jax.runtime.process import tune_process
from stepwiser_jax.runtime.runs import checkpoint_of, find_trained
from stepwiser_jax.runtime.store import read_record
from stepwiser_jax.search.policy import template_of
from stepwiser_jax.training.checkpoints import load_model


def export(run_dir: str, out: str, dtype: str) -> None:
    target = exporting.check_target(out)
    if not (trained := find_trained(run_dir, "train_judge")):
        raise UserError(f"{run_dir} is neither a run directory nor one of its stages, such as RUN_DIR/sft")
    judges = trained.stage == "train_judge"
    notes = (
        {"judge": read_record(trained.path / CARD)}
        if judges
        else {"prompts": {"policy": template_of(trained)}}
    )
    tune_process()
    model = load_model(checkpoint_of(trained), make_mesh(MeshConfig()))
    exporting.export(model, notes, model_card(trained, notes), dtype, target)
    print(target)
