"""Builds and GPUs on other hosts, through Ray Core. No disk is shared, and only the coordinator writes results."""

import os

# Or a thread that calls Ray just after the connection has closed would start a cluster of its own.
os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")
