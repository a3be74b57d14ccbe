"""The former name of `reference`, for as long as `mpt.parallel.layers` imports it."""

from mpt_kernels.sampling.reference import BLOCK

__all__ = ["BLOCK"]
