"""The Hopper backward family: one, two or three passes of one kernel, between `prepare` and `finish`.

`fmhatune_kernels.backward.passes` has the words for a pass. Here the resident side's gradients are in registers.
"""

from typing import Any

from fmhatune_kernels.family import Family
from fmhatune_kernels.signature import Signature
from fmhatune_kernels.sm90.backward.config import KNOBS
from fmhatune_kernels.sm90.backward.defaults import default_config, suggest
from fmhatune_kernels.sm90.backward.plan import Plan, make_plan


def _generate(plan: Plan) -> Any:
    from fmhatune_kernels.sm90.backward.kernel import generate

    return generate(plan)


def _workspace(plan: Plan) -> Signature:
    return plan.workspace.arguments


FAMILY = Family(
    arch="sm90",
    target="sm_90a",
    knobs=KNOBS,
    default=default_config,
    plan=make_plan,
    generate=_generate,
    features=frozenset({"window", "softcap", "varlen", "sinks", "hd_v", "backward", "deterministic"}),
    operation="backward",
    workspace=_workspace,
    suggest=suggest,
)
