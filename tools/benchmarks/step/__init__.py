"""The benchmark of whole training steps: its workloads, and one module for each side of the comparison."""
