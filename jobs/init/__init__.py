"""Writes a commented `pipeline.yaml` for some logs: from a preset, or from a look at the files."""

from ctxunits.jobs.init.writing import PRESETS, init

__all__ = ["PRESETS", "init"]
