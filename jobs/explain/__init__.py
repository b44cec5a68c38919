"""`explain`: one request's raw rows, the units that they made, and each nearby action's fate."""

from ctxunits.jobs.explain.explanation import Explanation, explain
from ctxunits.jobs.explain.terminal import describe

__all__ = ["Explanation", "describe", "explain"]
