"""The model that segments responses: behind an endpoint, or on the run's own devices."""

from typing import Literal

from pydantic import PositiveInt

from stepwiser_jax.method.segmentation import from_boundaries, from_tags
from stepwiser_jax.sampling.chat import ChatConfig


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
