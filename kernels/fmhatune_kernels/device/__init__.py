"""DSL code that every architecture shares."""
