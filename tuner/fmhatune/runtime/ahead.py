"""Compiles the kernels that calls will need, before the first of them is made."""

import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from fmhatune.build.artifact import Artifact
from fmhatune.build.provider import fetch_all, open_provider
from fmhatune.catalog.families import SM_COUNTS
from fmhatune.errors import UsageError
from fmhatune.host import machine
from fmhatune.records import config_key
from fmhatune.runtime.sources import Exported, name_of, source_named
from fmhatune.workload.mix import mix_of
from fmhatune_kernels.problem import Problem


def compile_ahead(problems: Iterable[Problem], table: Path | None, arch: str, jobs: int | None) -> list[Artifact]:
    """The kernels that this machine's card would take for the problems, or with no card the usual one."""
    source, arch = source_named(name_of(table)), machine.resolve_arch(arch)
    if isinstance(source, Exported) and source.table.cpu:
        raise UsageError(f"{table} carries its kernels, so its calls compile nothing")
    card = machine.card_for(arch)
    gpu, sms = (card.name, card.sm_count) if card else (None, SM_COUNTS[arch][0])
    variants = (source.variant(arch, gpu, problem, sms) for problem in problems)
    distinct = {(variant.spec, config_key(variant.config)): variant for variant in variants}
    with closing(open_provider(jobs=jobs)) as provider:
        artifacts = list(fetch_all(provider, list(distinct.values())))
    if failed := next((artifact for artifact in artifacts if artifact.error), None):
        raise UsageError(f"the kernel for {failed.variant.spec} did not build: {failed.error}")
    return artifacts


def precompile(
    workload: str | os.PathLike[str], table: str | os.PathLike[str] | None = None, arch: str = "auto"
) -> int:
    """Does what `tune precompile --workload` does, and gives the number of kernels."""
    return len(compile_ahead(mix_of({}, workload=Path(workload)), None if table is None else Path(table), arch, None))
