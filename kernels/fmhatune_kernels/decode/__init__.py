"""The decode family, for few queries over many keys. It uses cp.async and mma.sync, so it serves every architecture.

Memory limits it, and a warp's small MMA wastes less of a tile than the tensor cores' 64 or 128 rows would.
"""

from typing import Any

from fmhatune_kernels.decode.config import KNOBS
from fmhatune_kernels.decode.defaults import default_config, suggested_config, suits
from fmhatune_kernels.decode.plan import Plan, make_plan, workspace
from fmhatune_kernels.family import Family
from fmhatune_kernels.signature import cache_signature


def _generate(plan: Plan) -> Any:
    from fmhatune_kernels.decode.kernel import generate

    return generate(plan)


def decode_family(arch: str, target: str) -> Family:
    return Family(
        arch=arch,
        target=target,
        knobs=KNOBS,
        default=default_config,
        plan=make_plan,
        generate=_generate,
        features=frozenset({"window", "softcap", "varlen", "sinks", "hd_v", "cache", "kv_dtype"}),
        workspace=workspace,
        arguments=cache_signature,
        suggest=suggested_config,
        suits=suits,
    )
