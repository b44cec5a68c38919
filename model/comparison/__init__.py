"""Trains several configurations over the same seeds, and sets their results side by side."""

from ctxunits.model.comparison.results import as_markdown, write_tables
from ctxunits.model.comparison.summary import Row, summarize
from ctxunits.model.comparison.trials import Entry, Trial, run_trials

__all__ = ["Entry", "Row", "Trial", "as_markdown", "run_trials", "summarize", "write_tables"]
