"""The Hopper family: TMA loads and WGMMA, with producer warps and one to three consumer warpgroups."""

from typing import Any

from fmhatune_kernels.decode import decode_family
from fmhatune_kernels.family import Family
from fmhatune_kernels.sm90 import backward, prefill
from fmhatune_kernels.sm90.config import KNOBS
from fmhatune_kernels.sm90.cost import kernel_cost
from fmhatune_kernels.sm90.defaults import default_config, shortlist
from fmhatune_kernels.sm90.plan import Plan, make_plan


def _generate(plan: Plan) -> Any:
    from fmhatune_kernels.sm90.kernel import generate

    return generate(plan)


FAMILY = Family(
    arch="sm90",
    target="sm_90a",
    knobs=KNOBS,
    default=default_config,
    plan=make_plan,
    generate=_generate,
    cost=kernel_cost,
    features=frozenset({"window", "softcap", "varlen", "sinks", "hd_v"}),
    shortlist=shortlist,
)
FAMILIES = (FAMILY, prefill.FAMILY, decode_family(FAMILY.arch, FAMILY.target), backward.FAMILY)
