"""The typed config. Times and durations in it are integer milliseconds."""

from ctxunits.schemas.config.root import Config
from ctxunits.schemas.config.sources import Source

__all__ = ["Config", "Source"]
