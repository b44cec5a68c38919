"""The file that tells `compare` what to train."""

from datetime import date
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, StringConstraints, field_validator

from ctxunits.schemas.config.base import Section

Name = Annotated[str, StringConstraints(pattern=r"^\w[\w.=-]{0,63}$")]
"""It names a folder and a row of a spreadsheet, so it has no slash and starts no formula."""


class Contender(Section):
    config: str | None = None
    """Another pipeline.yaml than the comparison's, whose lake is built."""
    training: dict[str, Any] = Field(default={})
    first: date | None = Field(default=None, alias="from")
    last: date | None = Field(default=None, alias="to")


class Comparison(Section):
    config: str = "pipeline.yaml"
    seeds: tuple[NonNegativeInt, ...] = Field(default=(0, 1, 2), min_length=1)
    training: dict[str, Any] = Field(default={})
    """Changes to the pipeline's training section for every entry."""
    entries: dict[Name, Contender] = Field(min_length=1)
    """The others are compared with the first."""

    @field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed is repeated")
        return seeds
