"""Puts a kernel through every case. The same gate serves a GPU, the emulator and the peers."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from fmhatune.check.cases import Case, make_inputs
from fmhatune.check.compare import compare_output, lse_complaint
from fmhatune.check.guarded import Guarded
from fmhatune.check.reference import Reference, end_to_end, reference
from fmhatune.records import Verdict
from fmhatune.runtime.call import Call, Fault, Kernel

_FLOAT64_UP_TO = 2**24  # scores


def right_answer(case: Case, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Reference:
    problem = case.problem
    small = problem.batch * problem.heads * problem.seq * problem.seq_k <= _FLOAT64_UP_TO
    precision, scale = torch.float64 if small else torch.float32, case.softmax_scale

    def answer(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Reference:
        return reference(q, k, v, problem.causal, scale, precision, window=problem.window, softcap=problem.softcap)

    if not problem.varlen:
        return answer(q, k, v)
    queries, keys = case.starts
    parts = (tensor.tensor_split(starts[1:-1], 1) for tensor, starts in ((q, queries), (k, keys), (v, keys)))
    return end_to_end([answer(*sequence) for sequence in zip(*parts, strict=True)])


class Exam:
    """One case's tensors and right answers, made once and used for every kernel."""

    def __init__(self, case: Case, device: torch.device) -> None:
        problem, values = case.problem, make_inputs(case, device)
        self.case = case
        self._inputs = [Guarded(value.shape, value.dtype, device, case.strided) for value in values]
        for guarded, value in zip(self._inputs, values, strict=True):
            guarded.tensor.copy_(value)
        self._pristine = [guarded.bits.clone() for guarded in self._inputs]
        q, k, v = (guarded.tensor for guarded in self._inputs)
        self._o = Guarded(q.shape, q.dtype, device, case.strided)
        self._lse = Guarded((q.shape[0], problem.heads, q.shape[1]), torch.float32, device)
        self._expected = right_answer(case, q, k, v)
        options = (case.softmax_scale, problem.lse, case.sm_count, case.extras(device))
        self.call = Call(q, k, v, self._o.tensor, self._lse.tensor, *options)

    def _run(self, kernel: Kernel) -> None:
        self._o.wipe()
        self._lse.wipe()
        try:
            result = kernel(self.call)
        finally:
            changed = self._restore_inputs()
        if changed:
            raise Fault("wrong", f"it wrote to {changed}")
        if result is not None:
            self._o.tensor.copy_(result)
        if not (self._o.surroundings_intact() and self._lse.surroundings_intact()):
            raise Fault("wrong", "it wrote outside its outputs")

    def _restore_inputs(self) -> str:
        changed = []
        for name, guarded, pristine in zip("QKV", self._inputs, self._pristine, strict=True):
            if not torch.equal(guarded.bits, pristine):
                guarded.bits.copy_(pristine)
                changed.append(name)
        return " and ".join(changed)

    def _complaint(self, kernel: Kernel, has_lse: bool) -> str | None:
        if not self.call.store_lse and not self._lse.is_blank():
            return "it wrote an LSE that was not asked for"
        if self.call.store_lse and has_lse and (complaint := lse_complaint(self._lse.tensor, self._expected)):
            return complaint
        first = self._o.bits.clone(), self._lse.bits.clone()
        self._run(kernel)
        same = torch.equal(first[0], self._o.bits) and torch.equal(first[1], self._lse.bits)
        return None if same else "two runs on the same inputs differ"

    def sit(self, kernel: Kernel, has_lse: bool = True) -> Verdict:
        """`has_lse` is false for a peer that has no way to return one."""
        try:
            self._run(kernel)
            verdict = compare_output(self._o.tensor, self._expected)
            if verdict.status == "ok" and (complaint := self._complaint(kernel, has_lse)):
                verdict = replace(verdict, status="wrong", detail=complaint)
        except Fault as fault:
            verdict = Verdict(fault.status, None, str(fault))
        return verdict if verdict.status == "ok" else replace(verdict, detail=f"{self.case.name}: {verdict.detail}")


class Gate:
    def __init__(self, cases: Sequence[Case], device: torch.device) -> None:
        self.exams = [Exam(case, device) for case in cases]

    def judge(self, kernel: Kernel) -> Verdict:
        """The first failure, or else the verdict on the first case."""
        verdicts = []
        for exam in self.exams:
            verdicts.append(exam.sit(kernel))
            if verdicts[-1].status != "ok":
                return verdicts[-1]
        return verdicts[0]
