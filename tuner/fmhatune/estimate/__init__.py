"""Speeds with no GPU: quick arithmetic on a plan, for ordering configs, and the timing model's view of a built kernel.

None of it is a measurement.
"""
