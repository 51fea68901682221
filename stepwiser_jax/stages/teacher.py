"""The model that segments responses: behind an endpoint, or on the run's own devices."""

from collections.abc import Callable, Mapping
from typing import Literal

from pydantic import PositiveInt

from stepwiser_jax.judging.interface import Key
from stepwiser_jax.method.segmentation import from_boundaries, from_tags
from stepwiser_jax.model.model import Model
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import seed_of
from stepwiser_jax.sampling.endpoint import Answer, ChatConfig, Endpoint
from stepwiser_jax.sampling.requests import Request, Sampling
from stepwiser_jax.stages.context import Context

Teacher = Callable[[Mapping[Key, str]], list[Answer]]
"""Answers each prompt, in order."""


class TeacherConfig(ChatConfig):
    reply: Literal["tags", "boundaries"] = "tags"
    """The whole response with chunk tags, as in the paper; or only the numbers of the lines that start chunks."""
    attempts: PositiveInt = 8
    """The most segmentations of one response. The first that is valid is kept."""

    @property
    def template_name(self) -> str:
        return f"teacher_{self.reply}"

    def read(self, response: str, reply: str) -> list[str] | None:
        return (from_tags if self.reply == "tags" else from_boundaries)(response, reply)


def remote_teacher(config: TeacherConfig) -> Teacher:
    """Asks once at the start, so that a wrong address, key or name shows before hours of sampling."""
    [answer] = Endpoint(config.model_copy(update={"retries": min(config.retries, 3)})).ask(["Say OK."])
    if answer.fault == "refused":
        raise UserError(f"the teacher refuses even a short prompt: {answer.text}")
    endpoint = Endpoint(config)
    return lambda prompts: endpoint.ask(list(prompts.values()))


def local_teacher(config: TeacherConfig, model: Model, context: Context) -> Teacher:
    sampler, sampling = context.serve(model), Sampling(seed_of(context.seed, "teacher"), config.temperature)
    room = min(model.arch.context, context.sampler.cache_tokens - 2 * context.sampler.page_size)

    def ask(prompts: Mapping[Key, str]) -> list[Answer]:
        sampler.forget()
        ids = {key: sampler.tokenizer.prompt(prompt) for key, prompt in prompts.items()}
        requests = [
            Request(key, prompt, min(config.max_tokens, room - len(prompt)))
            for key, prompt in ids.items()
            if len(prompt) < room
        ]
        answers = dict.fromkeys(ids, Answer(f"the prompt has {room} tokens or more", "refused"))
        for rollout in sampler.stream(requests, sampling):
            text = sampler.tokenizer.decode(rollout.tokens)
            answers[rollout.id] = Answer.of(
                text, rollout.stop == "length", len(ids[rollout.id]), len(rollout.tokens)
            )
        return list(answers.values())

    return ask
