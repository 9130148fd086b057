"""Finds the fastest correct fused attention kernel for a shape and a GPU."""
