"""Divides mlx-lm's unchanged model code among ranks, for pipeline and tensor parallelism."""
