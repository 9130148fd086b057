"""This machine: its GPUs, its packages and its files."""
