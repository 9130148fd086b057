"""A backend whose forward kernels are plain torch, so that tests of arguments need no compile."""

import itertools

import torch

from fmhatune.operations.forward.reference import reference
from fmhatune.runtime.backend import Backend, LoadedKernel
from fmhatune_kernels.signature import signature_of


def _keys_and_values(call, sequence):
    if "page_table" not in call:
        starts = call.get("starts_k")
        rows = sequence if starts is None else (0, slice(*starts[sequence : sequence + 2]))
        return call["k"][rows], call["v"][rows]
    pages = call["page_table"][sequence].long() if call["paged"] else torch.tensor([sequence])
    size = call["k"].shape[1]
    cached = int(call["lengths"][sequence]) if call["has_lengths"] else len(pages) * size
    slots = torch.arange(cached + (call["k_new"].shape[1] if call["append"] else 0))
    for name in "kv" if call["append"] else "":
        call[name][pages[slots[cached:] // size], slots[cached:] % size] = call[f"{name}_new"][sequence]
    return [call[name][pages[slots // size], slots % size] for name in "kv"]


def _attend(spec, call):
    packed = call["packed"] if spec.cache else spec.varlen
    places = [(0, slice(*ends)) for ends in itertools.pairwise(call["starts_q"].tolist())] if packed else None
    for sequence, (batch, rows) in enumerate(places or [(n, slice(None)) for n in range(len(call["q"]))]):
        k, v = _keys_and_values(call, sequence)
        window = (call["left"], call["right"]) if spec.window else None
        features = {"window": window, "softcap": call["softcap"] if spec.softcap else None}
        answer = reference(call["q"][batch, rows][None], k[None], v[None], spec.causal, call["scale"], **features)
        call["o"][batch, rows] = answer.o[0]
        if call["store_lse"]:
            call["lse"][batch, :, rows] = answer.lse[0]


class PlainBackend(Backend):
    device_type = "cpu"

    def _kernel(self, source, device, problem):
        signature = signature_of(problem.spec)
        names = [argument.name for argument in signature]
        return LoadedKernel(lambda *given: _attend(problem.spec, dict(zip(names, given, strict=True))), signature, 4)
