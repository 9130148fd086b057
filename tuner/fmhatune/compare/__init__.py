"""Whether B is slower than A."""
