"""Where a compiled variant is checked: a GPU, which also times it, or the emulator."""
