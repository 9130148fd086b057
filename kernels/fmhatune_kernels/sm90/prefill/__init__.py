"""The Hopper prefill family: the forward kernel's consumers, fed with packed heads, split keys and pages."""

from typing import Any

from fmhatune_kernels.cost import KernelCost
from fmhatune_kernels.family import Config, Family
from fmhatune_kernels.prefill.dealing import FEATURES
from fmhatune_kernels.prefill.suiting import suits
from fmhatune_kernels.problem import HEAD_SIZES, Problem
from fmhatune_kernels.signature import Signature
from fmhatune_kernels.sm90.cost import CHIP, kernel_cost
from fmhatune_kernels.sm90.defaults import default_config as forward_default
from fmhatune_kernels.sm90.prefill.plan import KNOBS, PrefillPlan, default_config, make_plan


def _generate(plan: PrefillPlan) -> Any:
    from fmhatune_kernels.sm90.prefill.kernel import generate

    return generate(plan)


def _is_needed(problem: Problem) -> bool:
    return suits(problem, int(forward_default(problem.spec)["tile_m"]), CHIP.sms)


def _suits(problem: Problem) -> bool:
    """It also competes for packed prompts with grouped heads, where packing heads wastes less on the diagonal."""
    prompts = problem.varlen and problem.causal and not problem.window and problem.heads > problem.kv_heads
    return _is_needed(problem) or (prompts and problem.hd in HEAD_SIZES)


def _suggest(problem: Problem) -> Config | None:
    return default_config(problem.spec) if _is_needed(problem) else None


def _cost(plan: PrefillPlan) -> KernelCost:
    return kernel_cost(plan)._replace(q_waits_for_o=False, dealing=plan.dealing)


def _workspace(plan: PrefillPlan) -> Signature:
    return plan.dealing.workspace


FAMILY = Family(
    arch="sm90",
    target="sm_90a",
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
