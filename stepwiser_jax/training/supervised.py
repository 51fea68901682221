"""One update on given targets."""

from collections.abc import Sequence

from stepwiser_jax.runtime import hosts
from stepwiser_jax.training.packing import Batch
from stepwiser_jax.training.trainer import Trainer


def supervised_update(trainer: Trainer, rows: Sequence[Batch]) -> dict[str, float]:
    """Each host gives its own packed rows. The loss is averaged over all their trained tokens."""
    tokens = sum(hosts.gather(sum(int(row.trained.sum()) for row in rows)))
    sums = trainer.update(
        [(batch, trainer.baselines(batch)) for batch in trainer.micro_batches(rows)], tokens
    )
    return {"loss": sums["loss"] / tokens, "gradient_norm": sums["gradient_norm"], "tokens": tokens}
