"""The Blackwell backward family: one, two or three passes of one kernel, between `prepare` and `finish`.

`fmhatune_kernels.backward.passes` has the words for a pass. Here a CTA's 128 resident rows are the lanes of tensor
memory, which holds S, dP and the gradients. docs/blackwell-backward.md has a diagram of the warp roles.
"""

from typing import Any

from fmhatune_kernels.family import Family
from fmhatune_kernels.signature import Signature
from fmhatune_kernels.sm100.backward.config import KNOBS
from fmhatune_kernels.sm100.backward.defaults import default_config, suggest
from fmhatune_kernels.sm100.backward.plan import Plan, make_plan


def _generate(plan: Plan) -> Any:
    from fmhatune_kernels.sm100.backward.kernel import generate

    return generate(plan)


def _workspace(plan: Plan) -> Signature:
    return plan.workspace.arguments


FAMILY = Family(
    arch="sm100",
    target="sm_100a",
    knobs=KNOBS,
    default=default_config,
    plan=make_plan,
    generate=_generate,
    features=frozenset({"window", "softcap", "varlen", "sinks", "hd_v", "backward", "deterministic"}),
    operation="backward",
    workspace=_workspace,
    suggest=suggest,
)
