"""Writing files safely: atomically, and only over what mpt itself wrote."""
