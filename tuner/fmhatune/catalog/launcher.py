"""A family of kernels that is a plain Python function with knobs, such as the launcher of a Triton kernel."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple

from fmhatune.errors import UsageError
from fmhatune.operations.operation import Case
from fmhatune_kernels.family import Config, Family, Illegal, Knob
from fmhatune_kernels.problem import Problem, Spec

FEATURES = ("causal", "kv_heads", "seq_k", "lse", "scale", "strides", "window", "softcap", "sinks", "hd_v", "varlen")
COMPILED_IN = ("batch", "heads", "kv_heads", "seq", "seq_k", "lse", "scale", "strides", "window", "softcap")


@dataclass(frozen=True)
class Launcher:
    """A function `launch(q, k, v, **options, **knobs)` that computes attention on a GPU and returns O.

    `default` is a config, or gives one for a spec. `check(spec, config)` raises `Illegal` for one that cannot work.
    The gate asks only for the `features` that it has, and keeps what is `compiled_in` as the problem has it.
    `arch` is the one architecture that it is for, if there is one. A new version of one of its `packages` starts a new
    study. `precompile` is called like `launch`, ahead of it, on fake tensors in a process that has no GPU.
    """

    launch: Callable[..., Any]
    knobs: Sequence[Knob]
    default: Config | Callable[[Spec], Config]
    features: Collection[str] = ()
    compiled_in: Collection[str] = ()
    check: Callable[[Spec, Config], None] | None = None
    arch: str | None = None
    packages: Sequence[str] = ()
    precompile: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.launch):
            raise ValueError("launch must be a function of q, k and v")
        if not (self.knobs and all(isinstance(knob, Knob) and knob.values for knob in self.knobs)):
            raise ValueError("knobs must hold at least one Knob, and each knob a value")
        for field, known in (("features", FEATURES), ("compiled_in", COMPILED_IN)):
            if unknown := sorted(set(getattr(self, field)) - set(known)):
                raise ValueError(f"{field} has {unknown[0]!r}: it takes a set of {', '.join(known)}")

    def default_for(self, spec: Spec) -> Config:
        config = self.default(spec) if callable(self.default) else self.default
        if wrong := [knob.name for knob in self.knobs if config.get(knob.name) not in knob.values]:
            raise UsageError(f"the launcher's default must give {wrong[0]} one of that knob's values")
        return config

    def lacks(self, problem: Problem) -> list[str]:
        """The names of what the problem has, and the launcher has not."""
        has = {
            "causal": problem.causal,
            "kv_heads": problem.kv_heads != problem.heads,
            "seq_k": problem.seq_k != problem.seq,
            "lse": problem.lse,
        }
        needed = [*(name for name, value in has.items() if value), *problem.spec.features]
        return [name for name in needed if name not in self.features]

    def fitted(self, case: Case, problem: Problem) -> Case:
        """A hard case, less the features that the launcher lacks, and with the problem's values of what it compiles in.

        Heads are kept together with KV heads, and queries with keys.
        """
        held = {*self.compiled_in, *(name for name in ("lse", "scale", "strides") if name not in self.features)}
        for pair in ({"heads", "kv_heads"}, {"seq", "seq_k"}):
            held |= pair if pair & held else set()
        changes, packing = dict[str, Any](), case.packing
        if "kv_heads" not in self.features:
            changes["kv_heads"] = case.problem.heads
        if "seq_k" not in self.features:
            changes |= dict.fromkeys(("seq", "seq_k"), max(case.problem.seq, case.problem.seq_k))
            packing = tuple((max(lengths), max(lengths)) for lengths in packing)
        changes |= {name: getattr(problem, name) for name in held - {"scale", "strides"}}
        return replace(
            case,
            problem=replace(case.problem, **changes),
            packing=() if held & {"seq", "batch"} else packing,
            scale=None if "scale" in held else case.scale,
            strided=case.strided and "strides" not in held,
        )

    def family(self, arch: str) -> "LauncherFamily":
        """The launcher as the search takes it."""
        parts = (tuple(self.knobs), self.default_for, partial(_plan, self.check), self.launch)
        return LauncherFamily(arch, f"sm_{arch[2:]}a", *parts, features=frozenset(self.features), launcher=self)


class _UnknownResources(NamedTuple):
    smem_bytes: int = 0
    tmem_columns: int = 0


def _plan(check: Callable[[Spec, Config], None] | None, spec: Spec, config: Config) -> _UnknownResources:
    try:
        if check:
            check(spec, config)
    except Illegal:
        raise
    except Exception as error:
        raise UsageError(f"the launcher's check raised {type(error).__name__}: {error}") from error
    return _UnknownResources()


@dataclass(frozen=True, kw_only=True)
class LauncherFamily(Family):
    launcher: Launcher

    @cached_property
    def source_hash(self) -> str:
        try:
            words = [self.code_fingerprint, *map(version, self.launcher.packages)]
        except PackageNotFoundError as error:
            raise UsageError(f"the launcher needs the package {error.name}, which is not installed") from None
        return hashlib.sha256("\0".join(words).encode()).hexdigest()[:16]

    @cached_property
    def source_hashes(self) -> tuple[str, ...]:
        return (self.source_hash,)
