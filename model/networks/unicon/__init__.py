"""UniCon (Meituan, arXiv 2609.03290): attention within context units, then across them."""

from ctxunits.model.networks.unicon.ablations import build_unicon
from ctxunits.model.networks.unicon.config import SIZES, UniConConfig
from ctxunits.model.networks.unicon.network import UniCon

__all__ = ["SIZES", "UniCon", "UniConConfig", "build_unicon"]
