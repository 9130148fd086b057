"""The Blackwell family: TMA loads and tcgen05 products, with S and O in tensor memory."""

from pathlib import Path
from typing import Any

from fmhatune_kernels.family import Family, kernel_sources
from fmhatune_kernels.sm100.config import KNOBS
from fmhatune_kernels.sm100.cost import anatomy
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
    sources=kernel_sources(Path(__file__).parent),
    anatomy=anatomy,
    extras=True,
)
