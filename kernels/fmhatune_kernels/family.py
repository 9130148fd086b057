"""What a kernel family offers the tuner. Nothing here needs the DSL."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from fmhatune_kernels.cost import KernelCost
from fmhatune_kernels.fingerprint import PACKAGE, Root, build_fingerprint, code_fingerprint
from fmhatune_kernels.problem import EXTRAS, Problem, Spec
from fmhatune_kernels.signature import Signature, signature_of
from fmhatune_kernels.switches import unbounded_waits

Value = int | str | bool
Config = Mapping[str, Value]

# Each family after an architecture's first has a knob of this name, whose one value is the family's name.
GENERATOR = "generator"
FIRST_GENERATOR = "forward"

# By code fingerprint, the earlier source hash that stands for the same machine code. See benchmarks/same_code.py.
SAME_CODE = PACKAGE / "same_code.json"
_ENTRY_POINT = PACKAGE / "device" / "signature.py"
_OFFER = [PACKAGE / name for name in ("family.py", "cost.py", "anatomy.py")]  # They generate no code.
_CONTRACT = [_ENTRY_POINT, PACKAGE / "problem.py", PACKAGE / "signature.py"]


@dataclass(frozen=True)
class Knob:
    """One choice that changes the generated code. Integer values are listed in rising order.

    A search leaves out the `retired` values, which configs may still name. A config from before the knob existed has
    the `implied` value. A `fine` knob adjusts a kernel whose shape the other knobs have set, and is crossed with fewer
    of them. `caveats` pairs a value with what its user should know.
    """

    name: str
    values: tuple[Value, ...]
    meaning: str
    retired: tuple[Value, ...] = ()
    implied: Value | None = None
    fine: bool = False
    caveats: tuple[tuple[Value, str], ...] = ()


class Illegal(ValueError):
    """A config that cannot work. `reason` names the rule, and the message adds this config's numbers."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(f"{reason} ({detail})")
        self.reason = reason


class Plan(Protocol):
    """The resources that a legal config takes."""

    @property
    def smem_bytes(self) -> int: ...

    @property
    def tmem_columns(self) -> int: ...


def generator_of(config: Mapping[str, object]) -> str:
    """The name of the family that a config belongs to."""
    return str(config.get(GENERATOR, FIRST_GENERATOR))


@dataclass(frozen=True)
class Family:
    """A generator of kernels for one operation on one architecture.

    `plan` raises `Illegal` or returns what `generate` needs. `generate` imports the DSL and returns a `cute.jit`
    function with the arguments that `fmhatune_kernels.device.signature` describes. `default` is legal for its spec.
    `sources` are files that decide the generated code, and that `plan` and `generate` do not import.

    It is given only specs whose features are among its `features`; `extras` is short for windows, soft caps and packed
    batches. `workspace` gives the scratch tensors that a plan's kernel takes. Without `cost` there are no estimates;
    `anatomy` is the first release's name for it.

    `arguments` gives a spec's signature, if the family's kernels take more than the spec needs. `suggest` gives the
    knobs that suit a shape with no tuning, or None if another family suits it better. Each config that it can give
    costs a user a compile, so it gives few, and does not look at the number of keys of a sequence that decodes.
    `suits` says on which problems it is worth searching beside the other families. Where no family suggests anything,
    the estimate chooses from a spec's `shortlist`, whose first config is the one to take when in doubt.
    """

    arch: str
    target: str
    knobs: tuple[Knob, ...]
    default: Callable[[Spec], Config]
    plan: Callable[[Spec, Config], Plan]
    generate: Callable[[Any], Any]
    sources: tuple[Path, ...] = ()
    anatomy: Callable[[Any], KernelCost] | None = None
    extras: bool = False
    features: frozenset[str] = frozenset()
    operation: str = "forward"
    workspace: Callable[[Any], Signature] | None = None
    cost: Callable[[Any], KernelCost] | None = None
    arguments: Callable[[Spec], Signature] = signature_of
    suggest: Callable[[Problem], Config | None] | None = None
    suits: Callable[[Problem], bool] | None = None
    shortlist: Callable[[Spec], Sequence[Config]] | None = None

    @property
    def name(self) -> str:
        return generator_of({knob.name: knob.values[0] for knob in self.knobs})

    def lacks(self, spec: Spec) -> list[str]:
        """What keeps it from serving the spec: an operation or features, by name. Empty if it serves it."""
        if spec.operation != self.operation:
            return [spec.operation]
        return [name for name in spec.features if name not in self.features and not (self.extras and name in EXTRAS)]

    def caveats(self, config: Config) -> list[str]:
        found = ((knob.name, value, text) for knob in self.knobs for value, text in knob.caveats)
        return [f"{name}={value} {text}" for name, value, text in found if config.get(name) == value]

    def cost_of(self, spec: Spec, config: Config) -> KernelCost | None:
        """What the estimate knows of a legal config. None if the family does not say."""
        cost = self.anatomy or self.cost
        return cost(self.plan(spec, config)) if cost else None

    def workspace_of(self, plan: Any) -> Signature:
        return tuple(self.workspace(plan)) if self.workspace else ()

    def signature(self, spec: Spec, plan: Any) -> Signature:
        return (*self.arguments(spec), *self.workspace_of(plan))

    @property
    def _roots(self) -> list[Root]:
        functions = [_root_of(function) for function in (self.plan, self.generate, self.workspace)]
        return [*filter(None, functions), *((Path(path), None) for path in self.sources)]

    @cached_property
    def code_fingerprint(self) -> str:
        """A user's generator is not hashed with the calling convention, which every release keeps as it was."""
        salt = [self.target, self.name, *_switches()]
        if all(path.is_relative_to(PACKAGE) for path, _ in self._roots):
            return code_fingerprint([*self._roots, (_ENTRY_POINT, "fakes_for")], _OFFER, salt)
        return code_fingerprint(self._roots, [*_OFFER, *_CONTRACT], salt)

    @cached_property
    def source_hash(self) -> str:
        """Names the code that it generates, for results. Comments, renames and other families do not change it."""
        same_code: dict[str, str] = json.loads(SAME_CODE.read_bytes())
        return same_code.get(self.code_fingerprint, self.code_fingerprint)

    @cached_property
    def source_hashes(self) -> tuple[str, ...]:
        """Its source hash, and the one that the first release gave a user's generator with these very files."""
        text = b"".join(b"%b\0%b\0" % (path.name.encode(), _with_newlines(path)) for path in self.sources)
        released = self.sources and self.name == FIRST_GENERATOR
        return (self.source_hash, hashlib.sha256(text).hexdigest()[:16]) if released else (self.source_hash,)

    @cached_property
    def build_hash(self) -> str:
        """Names the text that it is built from, for the cache. Only comments and docstrings leave it unchanged."""
        return "-".join([build_fingerprint([*self._roots, (_ENTRY_POINT, None)]), *_switches()])


def _switches() -> list[str]:
    return ["unbounded"] if unbounded_waits() else []


def _with_newlines(path: Path) -> bytes:
    return path.read_bytes().replace(b"\r\n", b"\n")


def _root_of(function: Any) -> Root | None:
    """Where a function is defined. A lambda or a closure stands for all of its file."""
    if not inspect.isfunction(function):
        return None
    path, name = Path(function.__code__.co_filename).resolve(), function.__qualname__
    return (path, name if name.isidentifier() else None) if path.is_file() else None
