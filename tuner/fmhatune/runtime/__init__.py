"""Calls compiled kernels. Nothing here needs the DSL, the search or the store."""
