"""Compiles variants with no GPU, and keeps and carries the results."""
