"""The kernels: segment attention, the dense MoE and context compression."""
