"""The Megatron stack: megatron-core's weights and checkpoints, and transformer-engine's FP8."""
