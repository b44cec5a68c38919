"""Tries a config's mapping on a sample of users, and writes nothing."""

from ctxunits.jobs.check.document import document_of
from ctxunits.jobs.check.findings import Findings, check
from ctxunits.jobs.check.terminal import describe

__all__ = ["Findings", "check", "describe", "document_of"]
