"""Calls a Python function of (q, k, v) like a compiled kernel. Its keywords are those of fmhatune's own calls."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from fmhatune.build.script import Script
from fmhatune.catalog.families import launcher_family, module_of
from fmhatune.catalog.launcher import Launcher
from fmhatune.errors import UsageError
from fmhatune.launch.call import DTYPES, Call, Fault
from fmhatune.operations import operation_of
from fmhatune.operations.operation import Case
from fmhatune_kernels.problem import Problem
from fmhatune_kernels.signature import signature_of

_VECTORS = {
    "sinks": "sinks",
    "starts_q": "cu_seqlens_q",
    "starts_k": "cu_seqlens_k",
    "lengths": "cache_seqlens",
    "page_table": "page_table",
    "k_scale": "k_scale",
    "v_scale": "v_scale",
}


def _options(case: Case, call: Call) -> dict[str, Any]:
    """A call's keywords. One that asks for nothing is None or False."""
    problem = case.problem
    options = {name: getattr(problem, name) for name in ("causal", "window", "softcap")}
    options |= {"scale": call["scale"], "return_lse": problem.lse, "max_seqlen_q": None, "max_seqlen_k": None}
    if problem.varlen:
        longest = map(max, zip(*(case.packing or problem.lengths), strict=True))
        options |= zip(("max_seqlen_q", "max_seqlen_k"), longest, strict=True)
    return options | {keyword: call.get(name) for name, keyword in _VECTORS.items()}


def _described(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return type(value).__name__
    return f"{tuple(value.shape)} of {value.dtype} on {value.device.type}"


class FunctionKernel:
    """A function on the calls of one case. It gets the keywords that it names, and with `**` all that are set.

    It returns O, or O and the LSE. One that has no `knobs` and does not take `return_lse` is spared the LSE.
    """

    sm_count = 0  # It sizes its own grid.

    def __init__(self, function: Callable[..., Any], case: Case, knobs: Mapping[str, Any] | None = None) -> None:
        if case.problem.backward:
            raise NotImplementedError("a Python function is raced in the forward pass only")
        self._function, self._case, self._knobs = function, case, knobs or {}
        try:
            parameters = inspect.signature(getattr(function, "forward", function)).parameters  # It may be a Module.
        except ValueError:  # A function of an extension module may not tell.
            parameters = inspect.Signature().parameters
        self._parameters = parameters
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._wanted = ["o", "lse"] if case.problem.lse and (knobs or self._takes("return_lse")) else ["o"]
        self.signature = tuple(
            a for a in signature_of(case.problem.spec) if a.role != "output" or a.name in self._wanted
        )

    def _takes(self, keyword: str) -> bool:
        return self._takes_any or keyword in self._parameters

    def _is_set(self, keyword: str, value: Any) -> bool:
        return value is not None and value is not False and (keyword != "scale" or self._case.scale is not None)

    def _gets(self, keyword: str, value: Any) -> bool:
        """A function keeps its own default for what is None, as it may spell that in another way."""
        if (parameter := self._parameters.get(keyword)) is None:
            return self._takes_any and self._is_set(keyword, value)
        return value is not None or parameter.default is parameter.empty

    def ignored(self, call: Call) -> list[str]:
        """The keywords that change this call's result, and that the function does not take."""
        asked = (name for name, value in _options(self._case, call).items() if self._is_set(name, value))
        return [name for name in asked if name != "return_lse" and not self._takes(name)]

    def result(self, call: Call, **more: Any) -> Any:
        """What the function returns. A packed batch has no dimension for the batch."""
        problem = self._case.problem
        packed = ("q" if problem.cache else "qkv") if problem.varlen else ""
        keywords = {name: value for name, value in _options(self._case, call).items() if self._gets(name, value)}
        operands = (call[name][0] if name in packed else call[name] for name in "qkv")
        return self._function(*operands, **keywords, **self._knobs, **more)

    def __call__(self, call: Call) -> dict[str, torch.Tensor]:
        result = self.result(call)
        returned = dict(zip(("o", "lse"), result if isinstance(result, tuple | list) else (result,), strict=False))
        for name in self._wanted:
            found, wanted = _described(returned.get(name)), call[name][0] if self._case.problem.varlen else call[name]
            if found != _described(wanted):
                raise Fault("wrong", f"it returned {found} for {name.upper()}, and not {_described(wanted)}")
        return {name: returned[name].view(call[name].shape) for name in self._wanted}


def launcher_of(script: Script) -> Launcher:
    family = launcher_family(script.arch, Path(script.file))
    if family.source_hash != script.source_hash:  # Its results would be stored as another source's.
        raise UsageError("the launcher's source was edited during the run: start it again")
    return family.launcher


def kernel_of(script: Script, case: Case) -> FunctionKernel:
    if script.function is None:
        return FunctionKernel(launcher_of(script).launch, case, script.config)
    function = getattr(module_of(Path(script.file)), script.function, None)
    if not callable(function):
        raise UsageError(f"{script.file} has no function {script.function}")
    return FunctionKernel(function, case)


def precompile(script: Script, problem: Problem, sm_count: int) -> None:
    """Calls a launcher's `precompile` on fake tensors of the problem's shapes. This runs in a worker with no GPU."""
    from torch._subclasses import FakeTensorMode

    launcher, case = launcher_of(script), Case("the problem", problem, blank=True)
    assert launcher.precompile
    call = operation_of(problem.spec).checks().make_call(case, torch.device("cpu"))
    inputs = [each for each in signature_of(problem.spec) if each.role == "input"]
    with FakeTensorMode():
        call |= {a.name: torch.empty(call[a.name].shape, dtype=DTYPES[a.dtype], device="cuda") for a in inputs}
        FunctionKernel(launcher.precompile, case, script.config).result(call, arch=script.arch, sm_count=sm_count)
