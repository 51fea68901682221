"""Compiles a run's programs for a mesh, and adds up what each chip holds while one of them runs."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from stepwiser_jax.config import STAGES, Config
from stepwiser_jax.judging.rows import ROW, row_length
from stepwiser_jax.judging.scorer import class_probabilities
from stepwiser_jax.model.architecture import SAMPLING, TRAINING, Architecture, abstract_weights
from stepwiser_jax.model.heads import spread
from stepwiser_jax.model.model import compute_dtype
from stepwiser_jax.ops.kernels import Attention, Kernel, wanted_kernel
from stepwiser_jax.ops.paged.cache import abstract_cache
from stepwiser_jax.planning.shapes import Shapes
from stepwiser_jax.runtime.mesh import BATCH, host_mesh, replicas
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.sampling import batches, steps
from stepwiser_jax.sampling.draw import Rule
from stepwiser_jax.sampling.weights import gather_program
from stepwiser_jax.training.grpo import GrpoConfig
from stepwiser_jax.training.losses import Baselines, Loss
from stepwiser_jax.training.packing import empty_row, stack
from stepwiser_jax.training.programs import Programs, TrainerConfig

Resident = dict[str, int]
"""Bytes on each chip, by what they hold."""


class Program(NamedTuple):
    name: str
    resident: Resident
    function: Any
    """Jitted."""
    arguments: tuple[Any, ...]


class Needs(NamedTuple):
    """A stage's own programs, and what is resident at the moments when it samples or judges."""

    programs: list[Program]
    as_policy: Sequence[Resident] = ()
    as_judge: Sequence[Resident] = ()


@dataclass(frozen=True)
class Layout:
    """A config on a mesh. All arrays here are abstract: shapes and shardings, with no data."""

    config: Config
    mesh: Mesh

    def programs(self, shapes: Shapes) -> Iterator[Program]:
        """Each program at its largest shapes, with all that is resident at its worst moment."""
        c, (policy, judge, *_) = self.config, shapes
        as_policy, as_judge = [self._loaded(policy)], [self._loaded(judge, c.judge.one_pass)]
        for needs in (NEEDS[stage](self, shapes) for stage in filter(c.computes, STAGES)):
            yield from needs.programs
            as_policy += needs.as_policy
            as_judge += needs.as_judge
        same_programs = policy == judge and not c.judge.one_pass
        if same_programs or not c.task.steps:
            yield from self._sampling(
                "", policy, _worst(as_policy + as_judge if same_programs else as_policy)
            )
        if c.judge.one_pass:
            yield from self._scoring(judge, _worst(as_judge))
        elif not same_programs:
            yield from self._sampling("judge_", judge, _worst(as_judge))

    def segment(self, shapes: Shapes) -> Needs:
        teacher = shapes.teacher
        return Needs(list(self._sampling("teacher_", teacher, self._loaded(teacher))) if teacher else [])

    def sft(self, shapes: Shapes) -> Needs:
        return Needs(
            list(self._training("sft", shapes.policy, self.config.sft, Loss(), self.config.sft.length, {}))
        )

    def critique(self, shapes: Shapes) -> Needs:
        config, critic = self.config.critique, shapes.critic
        sampling = self._sampling("critic_", critic, self._loaded(critic)) if critic else ()
        return Needs(
            [*sampling, *self._training("critique", shapes.judge, config, Loss(), config.length, {})]
        )

    def train_judge(self, shapes: Shapes) -> Needs:
        c, judge, trainer = self.config, shapes.judge, self.config.train_judge
        name = "grpo" if trainer.uses_grpo(c.judge) else "judge_sft"
        loss, length = trainer.loss(c.judge, (0, 1)), trainer.row_length(c.judge, judge.context)
        held = self._sampler(judge, c.judge.one_pass) | self._reference(judge, trainer)
        training = list(self._training(name, judge, trainer, loss, length, held))
        return Needs(training, as_judge=[training[0].resident | {"gradient": 0}])

    def search(self, shapes: Shapes) -> Needs:
        both = self._loaded(*self._guide(shapes)) | {
            "the policy's sampler": sum(self._sampler(shapes.policy).values())
        }
        return Needs([], [both], [both])

    def select(self, shapes: Shapes) -> Needs:
        config = self.config.select
        training = self._training("select", shapes.policy, config, Loss(), config.length, {})
        return self.search(shapes)._replace(programs=list(training))

    def train_policy(self, shapes: Shapes) -> Needs:
        rl, policy = self.config.train_policy, shapes.policy
        judge = {"the judge": sum(self._sampler(*self._guide(shapes)).values()) if rl.step_weight else 0}
        held = self._sampler(policy) | self._reference(policy, rl) | judge
        training = list(
            self._training("train_policy", policy, rl, rl.clipped_loss(), rl.row_length(policy.context), held)
        )
        moments = [*self.search(shapes).as_policy, training[0].resident | {"gradient": 0}]
        return Needs(training, moments, moments)

    def _guide(self, shapes: Shapes) -> tuple[Architecture, bool]:
        return shapes.guide or shapes.judge, not shapes.guide and self.config.judge.one_pass

    def _reference(self, arch: Architecture, config: GrpoConfig) -> Resident:
        return {"reference weights": _bytes(self._master(arch))} if config.kl else {}

    def _loaded(self, arch: Architecture, one_pass: bool = False) -> Resident:
        """The weights are read in shards, and in the sampler's precision, before each replica gathers them."""
        read = abstract_weights(arch, self.mesh, TRAINING, self._dtype)
        return self._sampler(arch, one_pass) | {"weights as read": _bytes(read)}

    def _training(
        self, name: str, arch: Architecture, config: TrainerConfig, loss: Loss, length: int, others: Resident
    ) -> Iterator[Program]:
        programs = Programs(
            arch, self.mesh, config, loss, 1, self._dtype, self._kernel(arch, config.attention)
        )
        weights = self._master(arch)
        trained, frozen = (programs.adapters.eval_shape(0), weights) if config.lora else (weights, {})
        state = programs.start.eval_shape(trained)
        batch = _by_row(self.mesh, next(stack([empty_row(length)], config.micro_batch)))
        resident = others | {
            "master weights": _bytes(weights),
            **({"adapters and merged weights": _bytes([trained, weights])} if config.lora else {}),
            "optimiser": _bytes(state),
            "gradient": _bytes(trained),
        }
        baselines = Baselines(batch.advantages, batch.advantages)
        yield Program(name, resident, programs.accumulate, (trained, trained, frozen, batch, baselines))
        count = _everywhere(self.mesh, np.float32(0))
        yield Program(f"{name}_update", resident, programs.apply, (trained, state, trained, count))

    def _sampler(self, arch: Architecture, one_pass: bool = False) -> Resident:
        weights, cache = self._sampler_state(arch)
        return {"sampler weights": _bytes(weights), "cache": 0 if one_pass else _bytes(cache)}

    def _sampler_state(self, arch: Architecture) -> tuple[Any, Any]:
        wide, mesh, config = spread(arch, self.mesh), self._host, self.config.sampler
        cache = abstract_cache(wide, mesh, config.pages, config.page_size, self._dtype)
        return abstract_weights(wide, mesh, SAMPLING, self._dtype), cache

    def _sampling(self, prefix: str, arch: Architecture, resident: Resident) -> Iterator[Program]:
        mesh, config = self._host, self.config.sampler
        static = spread(arch, mesh), mesh, self._kernel(arch, config.attention, paged=True)
        sizes, state = (config.page_size, config.longest(arch.context)), self._sampler_state(arch)
        yield self._moving(prefix, arch, resident)
        pages = _by_row(mesh, batches.prefill_batch([], config.prefill_pages, *sizes))
        yield Program(f"{prefix}prefill", resident, steps.prefill, (*static, *state, pages))
        rows = _by_row(mesh, batches.decode_batch([], config.rows, *sizes))
        number, whole, mask = np.float32(0), np.int32(0), np.zeros(arch.vocabulary, bool)
        rule, fewest = _everywhere(mesh, (Rule(*(number, whole, number, mask, mask)), whole))  # type: ignore[arg-type]
        yield Program(
            f"{prefix}decode", resident, steps.decode, (*static, config.page_size, *state, rows, rule, fewest)
        )

    def _scoring(self, arch: Architecture, resident: Resident) -> Iterator[Program]:
        yield self._moving("judge_", arch, resident)
        c, mesh = self.config, self._host
        length = row_length(max(ROW, c.judge.longest_prompt(arch.context)))
        static = (
            spread(arch, mesh),
            mesh,
            self._kernel(arch, c.sampler.attention),
            tuple(range(c.judge.classes)),
        )
        batch = _by_row(mesh, next(stack([empty_row(length)], 1)))
        yield Program(
            "judge_scores", resident, class_probabilities, (*static, self._sampler_state(arch)[0], batch)
        )

    def _moving(self, prefix: str, arch: Architecture, resident: Resident) -> Program:
        """The old copy is freed first, and the new one is this program's output."""
        gather = gather_program(arch, self.mesh, self._dtype)
        return Program(
            f"{prefix}move_weights", resident | {"sampler weights": 0}, gather, (self._master(arch),)
        )

    def _master(self, arch: Architecture) -> Any:
        return abstract_weights(arch, self.mesh, TRAINING)

    def _kernel(self, arch: Architecture, attention: Attention, paged: bool = False) -> Kernel:
        return wanted_kernel(attention, self.mesh, arch.head_size, self._dtype, paged)

    @property
    def _host(self) -> Mesh:
        """The last host's. With no TPU attached, libtpu misnumbers the first host's chips on v5e and v6e."""
        return host_mesh(self.mesh, self.mesh.devices.flat[-1].process_index)

    @property
    def _dtype(self) -> str:
        return compute_dtype(self.config.model.precision, self.mesh)


NEEDS: dict[str, Callable[[Layout, Shapes], Needs]] = {
    **dict.fromkeys(("annotate", "label", "evaluate"), lambda *_: Needs([])),
    "segment": Layout.segment,
    "sft": Layout.sft,
    "critique": Layout.critique,
    "train_judge": Layout.train_judge,
    "search": Layout.search,
    "select": Layout.select,
    "train_policy": Layout.train_policy,
}


def measure(program: Program, limit: int) -> dict[str, Any]:
    """A row of the report. A program whose resident arrays alone are over the `limit` isn't compiled."""
    resident = sum(program.resident.values())
    row = {"name": program.name, "hbm_bytes": resident, "resident_bytes": program.resident, "compiled": False}
    if resident > limit:
        return row
    log.info(f"compiling {program.name}")
    try:
        compiled = program.function.lower(*program.arguments).compile()
    except jax.errors.JaxRuntimeError as error:
        if not (needed := re.search(r"(?:Used |temporaries \()([\d.]+)([KMGT])", str(error))):
            raise
        # The compiler stops when the program alone is too large, and says by its own count how large.
        size = int(float(needed[1]) * 1024 ** (1 + "KMGT".index(needed[2])))
        return row | {"hbm_bytes": max(limit + 1, size + (0 if needed[0].startswith("Used") else resident))}
    memory, text = compiled.memory_analysis(), compiled.as_text()
    outputs = max(0, memory.output_size_in_bytes - memory.alias_size_in_bytes)
    gathers = re.findall(r"= \(?\w+\[([\d,]*)\][^=]* all-gather(?:-start)?\(", text)
    return row | {
        "hbm_bytes": resident + memory.temp_size_in_bytes + outputs + memory.generated_code_size_in_bytes,
        "compiled": True,
        "in_place_bytes": memory.alias_size_in_bytes,
        "kernels": sorted(set(re.findall(r"%(paged_tile_attention|splash_mha_[a-z]+)\S* = ", text))),
        "gathered_shapes": sorted(set(gathers)),
    }


def _worst(moments: list[Resident]) -> Resident:
    return max(moments, key=lambda held: sum(held.values()))


def _bytes(arrays: Any) -> int:
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in jax.tree.leaves(arrays))


def _by_row(mesh: Mesh, part: Any) -> Any:
    """A batch in which each replica has a `part`."""
    sharding = NamedSharding(mesh, PartitionSpec(BATCH))
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((replicas(mesh) * len(x), *x.shape[1:]), x.dtype, sharding=sharding),
        part,
    )


def _everywhere(mesh: Mesh, arrays: Any) -> Any:
    sharding = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)
