"""UniDot (Meta, arXiv 2608.16797): two buses of tokens, whose dot products reach the classifier."""

from ctxunits.model.networks.unidot.config import SIZES, UniDotConfig
from ctxunits.model.networks.unidot.network import UniDot

__all__ = ["SIZES", "UniDot", "UniDotConfig"]
