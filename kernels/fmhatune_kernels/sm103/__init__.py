"""The B300 and GB300 families: SM100's generators, for a chip whose MUFU computes exponentials twice as fast."""

from dataclasses import replace
from typing import Any

from fmhatune_kernels import sm100
from fmhatune_kernels.cost import KernelCost
from fmhatune_kernels.family import Config, Family
from fmhatune_kernels.problem import Spec

_EXPS = 32  # of an SM in a clock
# With the MUFU no longer the limit, a polynomial exponential only takes issue slots.
_DEFAULTS: Config = {"poly_percent": 0}


def _for_sm103(family: Family) -> Family:
    sm100_cost = family.cost

    def default(spec: Spec) -> Config:
        return {name: _DEFAULTS.get(name, value) for name, value in family.default(spec).items()}

    def cost(plan: Any) -> KernelCost:
        assert sm100_cost
        kernel = sm100_cost(plan)
        return kernel._replace(chip=kernel.chip._replace(exps=_EXPS))

    return replace(family, arch="sm103", target="sm_103a", default=default, cost=cost if sm100_cost else None)


FAMILIES = tuple(map(_for_sm103, sm100.FAMILIES))
