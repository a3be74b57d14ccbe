"""Fused Triton kernels for RLHF, each with a torch twin."""
