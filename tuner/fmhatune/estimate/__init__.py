"""Quick arithmetic on a plan, for ordering configs. None of it is a measurement."""
