"""The Blackwell family: TMA loads and tcgen05 GEMMs, with S and O in tensor memory."""

from typing import Any

from fmhatune_kernels.decode import decode_family
from fmhatune_kernels.family import Family
from fmhatune_kernels.sm100 import backward, prefill
from fmhatune_kernels.sm100.config import KNOBS
from fmhatune_kernels.sm100.cost import kernel_cost
from fmhatune_kernels.sm100.defaults import default_config
from fmhatune_kernels.sm100.plan import Plan, make_plan


def _generate(plan: Plan) -> Any:
    from fmhatune_kernels.sm100.kernel import generate

    return generate(plan)


FAMILY = Family(
    arch="sm100",
    target="sm_100a",
    knobs=KNOBS,
    default=default_config,
    plan=make_plan,
    generate=_generate,
    cost=kernel_cost,
    features=frozenset({"window", "softcap", "varlen", "sinks", "hd_v"}),
)
FAMILIES = (FAMILY, prefill.FAMILY, decode_family(FAMILY.arch, FAMILY.target), backward.FAMILY)
