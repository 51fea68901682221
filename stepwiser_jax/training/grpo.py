"""One GRPO step: from groups of rewarded responses to several clipped updates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stepwiser_jax.model.architecture import Weights
from stepwiser_jax.runtime import hosts
from stepwiser_jax.training.losses import group_advantages
from stepwiser_jax.training.packing import Example, pack
from stepwiser_jax.training.trainer import Trainer


def grpo_step(
    trainer: Trainer,
    groups: Sequence[Sequence[Example]],
    rewards: np.ndarray,
    mini_batch: int,
    length: int,
    reference: Weights | None = None,
    weights: Sequence[float] | float = 1.0,
    dr_grpo_tokens: int | None = None,
) -> dict[str, float]:
    """Updates once for every `mini_batch` groups. `rewards` is [groups, group size].

    Each host gives its own groups, for the same number of updates. The metrics are of them all.
    `weights` scale each group's advantages. Dr. GRPO (Liu et al., arXiv 2503.20783) doesn't divide them by
    their deviation, and averages the loss as if every response had `dr_grpo_tokens`.
    """
    advantages = group_advantages(rewards, divide=not dr_grpo_tokens) * np.reshape(weights, (-1, 1))
    updates, computed, trained = [], 0, 0
    for start in range(0, len(groups), mini_batch):
        examples = [
            replace(example, advantage=advantage)
            for group, values in zip(groups[start : start + mini_batch], advantages[start:], strict=False)
            for example, advantage in zip(group, values, strict=True)
        ]
        # Without a KL term, zero advantage means zero gradient. Such tokens still count in the average.
        useful = [example for example in examples if example.advantage or reference]
        computed += sum(example.trained_tokens for example in useful)
        # The trainer's own old log-probabilities, not the sampler's, keep rounding out of the ratio.
        batches = [
            (batch, trainer.baselines(batch, old=start > 0, reference=reference))
            for batch in trainer.micro_batches(pack(useful, length))
        ]
        trained += sum(example.trained_tokens for example in examples)
        divisor = sum(dr_grpo_tokens or example.trained_tokens for example in examples)
        updates.append((batches, sum(hosts.gather(divisor))))
    sums: Counter[str] = Counter()
    for batches, divisor in updates:
        sums.update(trainer.update(batches, divisor))
    seen = hosts.total(
        groups=len(groups),
        reward=float(rewards.mean(axis=1).sum()),
        no_signal=int((advantages == 0).all(axis=1).sum()),
        surprise=-float(sum(np.sum(example.sampled_logprobs) for group in groups for example in group)),
        computed=computed,
        trained=trained,
    )
    tokens = max(1, seen["trained"])
    return {
        "reward": seen["reward"] / seen["groups"],
        "entropy": seen["surprise"] / tokens,  # The sampled tokens' mean surprise is an unbiased estimate.
        "no_signal": seen["no_signal"] / seen["groups"],
        "clip_fraction": sums["clipped"] / tokens,
        "sampler_gap": sums["sampler_gap"] / max(1, seen["computed"]),
        "loss": sums["loss"] / max(1, sum(divisor for _, divisor in updates)),
        "gradient_norm": sums["gradient_norm"] / len(updates),
        **({"kl": sums["kl"] / tokens} if reference else {}),
    }
