"""Processes that do the work which may crash or hang, so that the coordinator never does."""
