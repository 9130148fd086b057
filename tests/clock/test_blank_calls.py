"""The timing model's inputs: those of a real call, without the memory."""

from dataclasses import replace

import pytest
import torch

from fmhatune.operations import operation_of
from fmhatune.operations.operation import Case
from fmhatune_kernels.problem import Problem

SMALL = Problem.of(64, 3, seq_k=70, batch=2, heads=4, kv_heads=2)
KINDS = [{}, {"backward": True}, {"page_size": 16}, {"page_size": 1, "kv_dtype": "fp8"}, {"kv_dtype": "fp8"}]


def call_of(problem, blank):
    return operation_of(problem.spec).checks().make_call(Case("", problem, blank=blank), torch.device("cpu"))


@pytest.mark.parametrize("features", KINDS, ids=str)
def test_a_blank_call_has_the_shapes_and_the_integers_of_a_real_one(features):
    def outline(value):
        if not torch.is_tensor(value):
            return value
        return value.tolist() if value.dtype == torch.int32 else (value.shape, value.dtype)

    real, blank = (call_of(replace(SMALL, **features), blank) for blank in (False, True))
    assert {name: outline(value) for name, value in blank.items()} == {
        name: outline(value) for name, value in real.items()
    }


def test_a_blank_cache_may_be_larger_than_memory():
    call = call_of(replace(SMALL, batch=512, seq_k=1 << 20, heads=8, kv_heads=8, page_size=4096), blank=True)
    assert call["k"].nbytes == 1 << 39
    assert call["page_table"].unique().numel() == len(call["k"])
