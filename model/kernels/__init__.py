"""The operators that the networks spend their time in.

Each folder has one entry point, a `reference` that is its specification, and Triton `kernels`
that `fused` registers with PyTorch.
"""

from ctxunits.model.kernels.attention import segment_attention
from ctxunits.model.kernels.compression import Compressed, compress, unit_means
from ctxunits.model.kernels.moe import dense_moe
from ctxunits.model.kernels.startup import use_kernels

__all__ = ["Compressed", "compress", "dense_moe", "segment_attention", "unit_means", "use_kernels"]
