"""The shapes on which the prefill generators beat the forward ones."""

from fmhatune_kernels.problem import Problem

_LEAST_KEYS = 2048  # With fewer, the two further launches cost more than splitting saves.
_KEYS_PER_QUERY = 4
_WELL_FILLED = 0.85


def suits(problem: Problem, forward_tile_m: int, sms: int) -> bool:
    """A cache, a mixed batch, or a short chunk over a long context.

    The forward kernel gives each head its own work tiles. Those of a chunk are partly empty, or too few for the SMs.
    """
    if problem.cache or problem.decodes:
        return True
    left, _ = problem.reach
    if min(problem.seq_k, left) < max(_LEAST_KEYS, _KEYS_PER_QUERY * problem.seq):
        return False
    heads = problem.batch * problem.heads
    rounds = -(-heads * -(-problem.seq // forward_tile_m) // sms)
    return heads * problem.seq < _WELL_FILLED * rounds * sms * forward_tile_m
