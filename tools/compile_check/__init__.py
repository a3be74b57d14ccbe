"""Compiles the Triton kernels without a GPU. `launches` records what `cases` launch, and `compiler` compiles it."""
