"""Timing on a GPU, and what may be concluded from it."""
