"""The operators that the networks spend their time in.

Each folder has one entry point and a `reference` that is its specification. It may have Triton
`kernels`, which `fused` registers with PyTorch, and Numba kernels in `on_cpu`.
"""

from ctxunits.model.kernels.attention import segment_attention
from ctxunits.model.kernels.compression import Compressed, compress, unit_means
from ctxunits.model.kernels.moe import dense_moe
from ctxunits.model.kernels.startup import use_kernels

__all__ = ["Compressed", "compress", "dense_moe", "segment_attention", "unit_means", "use_kernels"]
