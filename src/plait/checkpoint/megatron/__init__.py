"""Megatron's `torch_dist` checkpoints, read and written without megatron-core."""
