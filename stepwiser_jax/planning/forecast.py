"""Tokens and hours for each stage, from the chips' published speeds and stated assumptions. Nothing is measured."""

import math
from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh

from stepwiser_jax.config import Config
from stepwiser_jax.model.architecture import Architecture, describe
from stepwiser_jax.model.heads import spread
from stepwiser_jax.model.model import compute_dtype
from stepwiser_jax.planning.hardware import Chip
from stepwiser_jax.runtime.mesh import replicas


@dataclass(frozen=True)
class Speeds:
    """Of one model on the whole mesh."""

    config: Config
    arch: Architecture
    mesh: Mesh
    chip: Chip

    @property
    def forward(self) -> float:
        """Tokens a second through the matrices, in large batches."""
        flops = self.mesh.size * self.chip.teraflops * 1e12 * self.config.forecast.compute_efficiency
        return flops / (2 * self._parameters)

    def training(self, remat: bool) -> float:
        return self.forward / (4 if remat else 3)

    def decoding(self, own: float, shared: float) -> tuple[float, float]:
        """Seconds a step, and tokens a second, when rows have `own` tokens of cache and share a prefix by 16."""
        wide, sampler = spread(self.arch, self.mesh), self.config.sampler
        held = own + shared / 16
        rows = replicas(self.mesh) * min(sampler.rows, sampler.cache_tokens / held)
        size = 4 if compute_dtype(self.config.model.precision, self.mesh) == "float32" else 2
        read = (
            replicas(self.mesh) * self._parameters
            + rows * held * 2 * wide.layers * wide.kv_heads * wide.head_size
        )
        bandwidth = self.mesh.size * self.chip.bandwidth * 1e9 * self.config.forecast.memory_efficiency
        step = size * read / bandwidth + rows / self.forward
        return step, rows / step

    @property
    def _parameters(self) -> int:
        """Those that are multiplied: an embedding that isn't also the head is only looked up."""
        weights = describe(self.arch)
        return sum(math.prod(w.shape) for name, w in weights.items() if name != "embedding" or self.arch.tied)


def forecast(policy: Speeds, judge: Speeds) -> dict[str, Any]:
    c, a = policy.config, policy.config.forecast
    response, reply = min(a.response_tokens, c.annotate.max_tokens), min(a.reply_tokens, c.judge.max_tokens)
    asked = 2 * a.prompt_tokens + response / 2

    def sampling(
        speeds: Speeds, count: float, length: float, prefix: float, sharing: float
    ) -> tuple[float, float]:
        """Tokens and seconds for `count` rollouts, of which every `sharing` have one prefill."""
        rate = speeds.decoding(length / 2, prefix)[1]
        return count * length, count * (length / rate + prefix / sharing / speeds.forward)

    def total(*parts: tuple[float, float]) -> tuple[float, float]:
        return sum(part[0] for part in parts), sum(part[1] for part in parts)

    examples = min(c.segment.problems or a.problems, a.problems) * (a.prompt_tokens + response)
    tuning = c.sft.steps * c.sft.batch * c.sft.length if c.sft.steps else examples

    grpo, problems = c.train_judge, float(min(c.annotate.problems or a.problems, a.problems))
    each = min(c.annotate.solutions, c.annotate.responses)
    solutions = problems * a.kept_problems * each
    if c.annotate.stop_when_enough:
        solutions = min(
            solutions, grpo.steps * grpo.batch / (a.chunks * (a.balanced_share if c.label.balance else 1))
        )
        problems = min(problems, solutions / a.kept_problems)
    solutions += c.annotate.validation_problems * a.kept_problems * each
    per_solution = (
        max(1, a.chunks - 1) * c.annotate.rollouts * (a.adaptive_share if c.annotate.adaptive else 1)
    )
    responses = (problems + c.annotate.validation_problems) * c.annotate.responses

    replies = grpo.steps * grpo.batch * grpo.group
    trained = replies * (1 if grpo.kl else a.groups_with_signal) * (reply + asked / grpo.group)
    # Every step waits for its longest reply.
    stragglers = grpo.steps * min(4 * reply, c.judge.max_tokens) * judge.decoding(reply / 2, asked)[0]
    validated = grpo.steps / grpo.validate_every * grpo.validation_examples
    searched = c.search.problems or 1000
    stages = {
        "sft": (tuning, tuning / policy.training(c.sft.remat)),
        "annotate": total(
            sampling(policy, responses, response, a.prompt_tokens, c.annotate.responses),
            sampling(
                policy, solutions * per_solution, response / 2, a.prompt_tokens + response, per_solution
            ),
        ),
        "train_judge": total(
            sampling(judge, replies, reply, asked, grpo.group),
            sampling(judge, validated, reply, asked, 1),
            (trained, trained / judge.training(grpo.remat) + trained / judge.forward + stragglers),
        ),
        "evaluate": sampling(judge, 2 * (c.evaluate.items or 3400) * a.chunks, reply, asked, a.chunks),
        "search": total(
            sampling(policy, 3 * searched, response, a.prompt_tokens, 1),
            sampling(judge, 2 * searched * a.chunks, reply, asked, a.chunks),
        ),
    }
    reused = ("sft", "annotate") if c.reuse.annotations else ("sft",) if c.reuse.policy else ()
    return {
        "stages": {
            stage: {
                "tokens": round(tokens),
                "hours": round(seconds / 3600, 2),
                "chip_hours": round(seconds / 3600 * policy.mesh.size, 1),
            }
            for stage, (tokens, seconds) in stages.items()
            if stage in c.stages and stage not in reused
        },
        "assumptions": a.model_dump(),
    }
