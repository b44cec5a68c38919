"""Compiles each kernel launch of the operators for one GPU architecture, with no GPU.

Run as a program, since a process that interprets Triton cannot compile it. It prints each
launch's kernel and shared memory as JSON.
"""

import itertools
import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ctxunits.model.kernels.attention import fused as attention
from ctxunits.model.kernels.compression import fused as compression
from ctxunits.model.kernels.moe import fused as moe

POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
# Sizes are 32-bit in eager launches and 64-bit in exported ones, so each is built once.
SIZE_TYPE = {80: "i32", 90: "i64"}
ARCHITECTURE = int(sys.argv[1])
launches = {}


class Recorder:
    """Stands in for `wrap_triton`, and notes a launch where that would make it."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.record

    def record(self, *arguments, **constants):
        options = {
            key: constants.pop(key) for key in ("num_warps", "num_stages") if key in constants
        }
        types, aligned = {}, {}
        for index, (name, value) in enumerate(zip(self.kernel.arg_names, arguments, strict=False)):
            if value is None:
                constants[name] = None
            elif torch.is_tensor(value):
                types[name], aligned[index,] = POINTERS[value.dtype], [["tt.divisibility", 16]]
            else:
                types[name] = SIZE_TYPE[ARCHITECTURE]
        types = {name: types.get(name, "constexpr") for name in self.kernel.arg_names}
        source = ASTSource(self.kernel, types, constants, aligned)
        launches[self.kernel.__name__, str(types), str(constants)] = source, options


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def launch_everything():
    offsets = torch.tensor([0, 2, 4], dtype=torch.int32)

    def attend(size, short, biased, dtype=torch.bfloat16, window=None):
        q, kv = zeros(4, 4, size, dtype=dtype), zeros(4, 2, 4, size, dtype=dtype)
        bias = zeros(4, dtype=torch.float32) if biased else None
        attention.fused_attention(q, kv, offsets, offsets, bias, window, short).sum().backward()

    for size, short in itertools.product((16, 32, 64, 128), (True, False)):
        attend(size, short, biased=not short)
    attend(128, short=False, biased=False, window=128)
    attend(128, short=False, biased=True, dtype=torch.float32)

    sizes = [(32, 128, torch.bfloat16), (512, 8192, torch.bfloat16), (512, 8192, torch.float32)]
    for width, hidden, dtype in sizes:
        tokens, weights = zeros(4, width, dtype=dtype), zeros(4, 4, dtype=torch.float32)
        experts = zeros(2, hidden, width, dtype=dtype), zeros(width, hidden, dtype=dtype)
        moe.fused_experts(tokens, weights, *experts).sum().backward()
        with torch.no_grad():
            moe.fused_experts(tokens, weights, *experts)

        keys, slots = compression.pool(tokens, offsets), torch.stack([offsets, offsets])
        for noise in (None, torch.zeros(2)):
            gates = compression.choose(keys, zeros(2, width), noise, offsets, offsets, 500, 1.0)[0]
        kept = compression.gather(tokens, offsets, slots, 2, 4)[0]
        (gates.sum() + kept.sum()).backward()


if __name__ == "__main__":
    attention.wrap_triton = compression.wrap_triton = moe.wrap_triton = Recorder
    launch_everything()
    gpu = GPUTarget("cuda", ARCHITECTURE, 32)
    built = [triton.compile(source, gpu, options) for source, options in launches.values()]
    print(json.dumps([[kernel.name, kernel.metadata.shared] for kernel in built]))
