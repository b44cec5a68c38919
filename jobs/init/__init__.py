"""Writes a commented `pipeline.yaml` for some logs: from a preset, or from what their rows show.

A draft goes through these modules in turn:

    sampling            groups the files into logs, and reads a part of each
    profiling, views    turn records into fields, and fields into flat rows
    streams             splits a log into its kinds of event
    clocks, keys        find the time, request, user, item and position of exposures
    links, roles        find how the other streams join those
    outcomes, features  tell labels and outcomes from inputs
    draft, trial        spell out each likely mapping, and keep the one that `check` finds best
"""

from ctxunits.jobs.init.recognition import PRESETS
from ctxunits.jobs.init.writing import Written, init, write_config

__all__ = ["PRESETS", "Written", "init", "write_config"]
