"""Exposure logs to context units, packed shards and trained ranking models.

Each name here is imported on first use, so a build needs no torch and training no data engine.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Scorer", "ShardLoader", "build", "load_config", "train"]

if TYPE_CHECKING:
    from ctxunits.jobs.build import build
    from ctxunits.jobs.config import load_config
    from ctxunits.jobs.serving.scorer import Scorer
    from ctxunits.jobs.train import train
    from ctxunits.model.loader import ShardLoader
else:
    _MODULES = {
        "Scorer": "ctxunits.jobs.serving.scorer",
        "ShardLoader": "ctxunits.model.loader",
        "build": "ctxunits.jobs.build",
        "load_config": "ctxunits.jobs.config",
        "train": "ctxunits.jobs.train",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
