"""The gate: whether a kernel computes attention, and touches nothing else."""
