"""The paper's segmentation: the base model's correct responses, cut into chunks by a teacher."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from stepwiser_jax.judging.interface import Key
from stepwiser_jax.method.chunks import escape, find_paragraphs
from stepwiser_jax.method.prompts import teacher_prompt
from stepwiser_jax.model.model import Model
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import seed_of
from stepwiser_jax.runtime.progress import log, progress
from stepwiser_jax.sampling.chat import Chat, LocalChat, open_chat
from stepwiser_jax.sampling.devices import Devices
from stepwiser_jax.sampling.requests import Sampling
from stepwiser_jax.search.policy import Policy
from stepwiser_jax.stages.context import Context
from stepwiser_jax.stages.rollouts import respond
from stepwiser_jax.stages.segment import SegmentConfig, summarise
from stepwiser_jax.stages.teacher import TeacherConfig
from stepwiser_jax.stages.trial import Trial
from stepwiser_jax.store.files import Row
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.tasks.task import Problem

_SHARD = 64


def run(
    config: SegmentConfig,
    context: Context,
    base: Callable[[], Model],
    local: Callable[[], Model] | None,
    folder: Folder,
) -> dict[str, Any]:
    """`local` loads the teacher, if it is not behind an endpoint."""
    asking = config.teacher
    assert asking
    remote = None if local else open_chat(asking, None, Devices(context.mesh), context.seed)
    before = _respond(config, context, Policy(context.serve(base()), context.prompts.base), folder)
    # Only now, so that the two models are never on the devices together.
    teacher = LocalChat(asking, context.serve(local()), context.seed) if local else remote
    assert teacher
    template = getattr(context.prompts, asking.template_name)
    sources = {name.replace("responses", "solutions"): name for name in folder.names("responses")}
    missing = folder.missing(list(sources))

    def segment(name: str) -> list[Row]:
        return _segment(asking, teacher, template, folder.table(sources[name]).to_pylist())

    with progress("segment teacher", len(sources), "shard", len(sources) - len(missing)) as advance:
        for _ in folder.make(missing, segment):
            advance(1)
    return hosts.on_first(
        lambda: {"teacher": _cost(folder), **summarise(context.task, folder), "before": before}
    )


def compare(config: SegmentConfig, context: Context, segmented: Folder, tuned: Folder) -> dict[str, Any]:
    """Steps, tokens and accuracy of the base model, cut at blank lines, and of the tuned one, cut at its tags."""
    after = _trial(config, context).run(
        context.policy(context.load(tuned.path / "latest")), tuned, "compared"
    )
    return {"before": segmented.summary["before"], "after": after}


def _trial(config: SegmentConfig, context: Context) -> Trial:
    problems = context.task.splits["validation"][: config.compared_problems]
    sampling = Sampling(seed_of(context.seed, "segment"), config.temperature)
    return Trial(context.task, problems, config.responses, config.max_tokens, sampling)


def _respond(config: SegmentConfig, context: Context, base: Policy, folder: Folder) -> dict[str, Any]:
    """Stores the responses to keep, and returns the base model's figures."""
    trial = _trial(config, context)

    def kept(problems: list[Problem]) -> list[Row]:
        rows = []
        for row in respond(base, context.task, problems, config.responses, config.max_tokens, trial.sampling):
            right = (each["tokens"] for each in row["responses"] if each["status"] == "correct")
            texts = dict.fromkeys(escape(base.text(tokens)).strip() for tokens in right)
            rows.append(
                {key: row[key] for key in ("id", "problem", "answer")} | {"kept": [*texts][: config.keep]}
            )
        return rows

    problems = context.task.splits["train"][: config.problems]
    folder.fill("responses", problems, _SHARD, kept)
    return trial.run(base, folder, "compared", find_paragraphs)


def _segment(config: TeacherConfig, teacher: Chat, template: str, problems: list[Row]) -> list[Row]:
    """A row for each kept response. It has no chunks if every attempt failed."""
    rows: dict[Key, Row] = {
        (row["id"], index): {
            **{"problem": row["problem"], "answer": row["answer"], "response": response, "chunks": []},
            **{"attempts": [], "prompt_tokens": 0, "reply_tokens": 0},
        }
        for row in problems
        for index, response in enumerate(row["kept"])
    }
    pending, answers = list(rows), []
    for attempt in range(config.attempts):
        prompts = {
            (*k, attempt): teacher_prompt(template, rows[k]["problem"], rows[k]["response"]) for k in pending
        }
        answers += (
            latest := teacher.reply({k: [{"role": "user", "content": p}] for k, p in prompts.items()})
        )
        for row, answer in zip(map(rows.__getitem__, pending), latest, strict=True):
            row["chunks"] = (not answer.fault and config.read(row["response"], answer.text)) or []
            row["attempts"].append(answer.fault or ("valid" if row["chunks"] else "invalid"))
            row["prompt_tokens"] += answer.prompt_tokens
            row["reply_tokens"] += answer.reply_tokens
        pending = [key for key in pending if rows[key]["attempts"][-1] not in ("valid", "refused")]
    # One response may be too long. A teacher that fails on all is broken, and its shard must not count as done.
    if len(rows) > 1 and all(answer.fault for answer in answers):
        raise UserError(
            f"the teacher gave no whole reply for any of {len(rows)} responses; the last was {answers[-1].fault} "
            f"({answers[-1].text[:300]!r}). See segment.teacher.url and segment.teacher.max_tokens."
        )
    return list(rows.values())


def _cost(folder: Folder) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    attempts: Counter[str] = Counter()
    for row in folder.rows("solutions"):
        attempts.update(row["attempts"])
        counts.update(responses=1, prompt_tokens=row["prompt_tokens"], reply_tokens=row["reply_tokens"])
    if dropped := counts["responses"] - attempts["valid"]:
        log.warning(
            f"{dropped} of {counts['responses']} responses got no valid segmentation: {dict(attempts)}"
        )
    return {**counts, "dropped": dropped, "attempts": dict(attempts)}
