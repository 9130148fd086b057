"""The gate: whether a kernel performs its operation, and touches nothing else."""
