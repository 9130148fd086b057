"""The Blackwell prefill family: the forward kernel's GEMMs and softmax, fed with packed heads, split keys and pages."""

from typing import Any

from fmhatune_kernels.cost import KernelCost
from fmhatune_kernels.family import GENERATOR, Config, Family
from fmhatune_kernels.prefill.dealing import FEATURES, NAME
from fmhatune_kernels.prefill.suiting import suits
from fmhatune_kernels.problem import Problem
from fmhatune_kernels.signature import Signature
from fmhatune_kernels.sm100.cost import CHIP, kernel_cost
from fmhatune_kernels.sm100.defaults import default_config as forward_default
from fmhatune_kernels.sm100.prefill.plan import KNOBS, PrefillPlan, default_config, make_plan


def _generate(plan: PrefillPlan) -> Any:
    from fmhatune_kernels.sm100.prefill.kernel import generate

    return generate(plan)


def _suits(problem: Problem) -> bool:
    return suits(problem, int(forward_default(problem.spec)["tile_m"]), CHIP.sms)


def _suggest(problem: Problem) -> Config | None:
    return {GENERATOR: NAME} if _suits(problem) else None


def _cost(plan: PrefillPlan) -> KernelCost:
    return kernel_cost(plan)._replace(dealing=plan.dealing)


def _workspace(plan: PrefillPlan) -> Signature:
    return plan.dealing.workspace


FAMILY = Family(
    arch="sm100",
    target="sm_100a",
    knobs=KNOBS,
    default=default_config,
    plan=make_plan,
    generate=_generate,
    features=FEATURES,
    workspace=_workspace,
    cost=_cost,
    suggest=_suggest,
    suits=_suits,
)
