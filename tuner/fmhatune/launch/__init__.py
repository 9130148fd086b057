"""Launches a compiled kernel from its signature, on a GPU or in the emulator. It knows no operation."""
