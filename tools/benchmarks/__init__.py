"""Benchmarks of mpt beside its peers. Those of single kernels are in `kernels/benchmarks`."""
