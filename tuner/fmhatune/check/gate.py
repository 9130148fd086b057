"""Puts a kernel through every case. The same gate serves a GPU, the emulator and the peers.

It works from the kernel's signature and the operation's checks, and knows no argument by name.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from fmhatune.check.guarded import Guarded
from fmhatune.launch.call import DTYPES, Fault, Kernel, is_wanted, shape_of
from fmhatune.operations import further_cases, operation_of
from fmhatune.operations.operation import Case
from fmhatune.records import Verdict
from fmhatune_kernels.signature import Argument, Signature, signature_of, with_role

_STRIDED_RANK = 4  # of (batch, seq, heads, hd)


def _tensors(guarded: Mapping[str, Guarded]) -> dict[str, torch.Tensor]:
    return {name: each.tensor for name, each in guarded.items()}


class PreparedCase:
    """One case's tensors and right answer, made once and used for every kernel. `call` has its inputs and outputs."""

    def __init__(self, case: Case, device: torch.device) -> None:
        spec = case.problem.spec
        self.case, self._device = case, device
        self._checks, signature = operation_of(spec).checks(), signature_of(spec)
        self._same_bits = operation_of(spec).same_bits(spec)
        call = self._checks.make_call(case, device)
        inputs = [each for each in with_role(signature, "input") if is_wanted(each, call)]
        self._inputs = {each.name: self._guard(each, call[each.name].shape) for each in inputs}
        self._updated = [each.name for each in inputs if each.updated_if and call[each.updated_if]]
        for name, guarded in self._inputs.items():
            call[name] = guarded.tensor.copy_(call[name])
        self._pristine = {name: guarded.bits.clone() for name, guarded in self._inputs.items()}
        self._outputs = {
            each.name: self._guard(each, shape_of(each, signature, call)) for each in with_role(signature, "output")
        }
        self._right_answer = self._checks.right_answer(case, call)
        self.call = {**call, **_tensors(self._outputs)}

    def _guard(self, argument: Argument, shape: Sequence[int]) -> Guarded:
        strided = self.case.strided and argument.aligned and argument.role != "workspace"
        return Guarded(shape, DTYPES[argument.dtype], self._device, strided and len(shape) == _STRIDED_RANK)

    def _run(self, kernel: Kernel) -> dict[str, torch.Tensor]:
        """Runs the kernel on outputs and a workspace that are all NaN, and checks that it wrote nowhere else.

        Gives copies of the inputs that it was to update in place.
        """
        call = {**self.call, "sm_count": self.case.sm_count or kernel.sm_count}
        workspace = {
            each.name: self._guard(each, shape_of(each, kernel.signature, call))
            for each in with_role(kernel.signature, "workspace")
        }
        for output in self._outputs.values():
            output.wipe()
        try:
            own_outputs = kernel({**call, **_tensors(workspace)})
            updated = {name: self._inputs[name].tensor.clone() for name in self._updated}
            spared = [name for name in updated if self._inputs[name].surroundings_intact()]
        finally:
            changed = self._restore_inputs()
        if changed := [name for name in changed if name not in spared]:
            raise Fault("wrong", f"it wrote to {' and '.join(map(str.upper, changed))}")
        for name, tensor in (own_outputs or {}).items():
            self._outputs[name].tensor.copy_(tensor)
        if not all(output.surroundings_intact() for output in self._outputs.values()):
            raise Fault("wrong", "it wrote outside its outputs")
        if not all(each.surroundings_intact() for each in workspace.values()):
            raise Fault("wrong", "it wrote outside its workspace")
        return updated

    def _restore_inputs(self) -> list[str]:
        """Undoes any write to the inputs, so that the next kernel is not blamed. Gives the names of those written."""
        changed = [
            name for name, guarded in self._inputs.items() if not torch.equal(guarded.bits, self._pristine[name])
        ]
        for name in changed:
            self._inputs[name].bits.copy_(self._pristine[name])
        return changed

    def _judge(self, kernel: Kernel, same_bits: bool) -> Verdict:
        updated = self._run(kernel)
        wanted = [each.name for each in with_role(kernel.signature, "output") if is_wanted(each, self.call)]
        outputs = {name: self._outputs[name].tensor for name in wanted}
        verdict = self._checks.compare(outputs | updated, self._right_answer)
        if verdict.status != "ok":
            return verdict
        for name, output in self._outputs.items():
            if name not in wanted and not output.is_blank():
                return replace(verdict, status="wrong", detail=f"it wrote {name.upper()}, which was not asked for")
        first = {name: output.bits.clone() for name, output in self._outputs.items()}
        updated = self._run(kernel)
        if not same_bits:
            return self._checks.compare(outputs | updated, self._right_answer)
        if not all(torch.equal(first[name], output.bits) for name, output in self._outputs.items()):
            return replace(verdict, status="wrong", detail="two runs on the same inputs differ")
        return verdict

    def run(self, kernel: Kernel, peer: bool = False) -> Verdict:
        """Runs the kernel on this case twice, and judges the outputs that its signature has.

        A `peer` must be right both times, but need not give the same bits unless the problem asks for that.
        """
        try:
            verdict = self._judge(kernel, self.case.problem.deterministic if peer else self._same_bits)
        except Fault as fault:
            verdict = Verdict(fault.status, None, str(fault))
        return verdict if verdict.status == "ok" else replace(verdict, detail=f"{self.case.name}: {verdict.detail}")


def _first_failure(verdicts: Iterable[Verdict]) -> Verdict:
    """The first failure, or else the first verdict."""
    passed = []
    for verdict in verdicts:
        if verdict.status != "ok":
            return verdict
        passed.append(verdict)
    return passed[0]


class Gate:
    def __init__(self, cases: Sequence[Case], device: torch.device) -> None:
        self.cases, self._device = [PreparedCase(case, device) for case in cases], device
        self._further: dict[Signature, list[PreparedCase]] = {}
        self._prepared = {each.case: each for each in self.cases}

    def _further_cases(self, signature: Signature) -> list[PreparedCase]:
        """The cases for what a kernel takes beyond its spec's arguments, prepared when the first such kernel comes."""
        taken = with_role(signature, "input", "output", "scalar", "unused")
        if taken not in self._further:
            cases = further_cases(self.cases[0].case.problem.spec, taken)
            self._further[taken] = [PreparedCase(case, self._device) for case in cases]
        return self._further[taken]

    def judge(self, kernel: Kernel) -> Verdict:
        """The first failure, or else the verdict on the first case."""
        return _first_failure(case.run(kernel) for case in (*self.cases, *self._further_cases(kernel.signature)))

    def judge_fitted(self, kernel_for: Callable[[Case], Kernel], fit: Callable[[Case], Case]) -> Verdict:
        """As `judge`, for a kernel that is made for each case. The cases after the first are fitted to it."""
        first, *hard = (each.case for each in self.cases)
        cases = [first, *map(fit, hard)]
        self._prepared |= {case: PreparedCase(case, self._device) for case in cases if case not in self._prepared}
        return _first_failure(self._prepared[case].run(kernel_for(case)) for case in cases)
