"""What is particular to the Blackwell backward family: its tensor memory, its order of GEMMs and its defaults."""

import itertools

import pytest

import fmhatune
from fmhatune.catalog.families import family_of
from fmhatune.catalog.space import Space
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import Spec
from support.gradients import assert_gradients, by_definition, leaves, loss_of

FAMILY = family_of("sm100", "backward")
SPECS = [Spec(hd, "bf16", True, hd_v=hd_v, backward=True) for hd, hd_v in ((64, None), (128, None), (192, 128))]


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_a_gemm_overwrites_only_operands_that_an_earlier_gemm_has_read(spec):
    space = Space.of(FAMILY, spec)
    for each in itertools.chain(*(FAMILY.plan(spec, space.config(point)).passes for point in space.points)):
        place = each.gemm_order.index
        assert each.tmem_offsets["end"] <= each.tmem_columns <= 512
        if each.p_in_s:
            assert place("dv") < place("s")
        if each.ds_in_dp:
            assert place("score_gradient") < place("dq" if each.dq_in_dp else "dp")


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_no_default_assumes_an_order_of_gemms(spec):
    assert FAMILY.caveats(FAMILY.default(spec)) == []
    assert len(FAMILY.caveats({**FAMILY.default(spec), "mma_order": "assumed"})) == 1


@pytest.mark.parametrize(
    ("hd", "knobs", "reason"),
    [
        (64, {"ds_path": "smem", "mma_order": "assumed"}, "no order to assume"),
        (64, {"dq_transposed": True}, "MMA shape"),
        (128, {"stages": 4}, "shared memory"),
        (256, {"dv_pass": False}, "tensor memory"),
    ],
)
def test_what_cannot_run_is_refused(hd, knobs, reason):
    spec = Spec(hd, "bf16", True, backward=True)
    with pytest.raises(Illegal, match=reason):
        FAMILY.plan(spec, {**FAMILY.default(spec), **knobs})


@pytest.mark.dsl
def test_the_public_call_is_differentiable():
    inputs = leaves("cpu", 70, 150, batch=2)
    with fmhatune.emulating("sm100"):
        outputs = fmhatune.attention(*inputs, causal=True, return_lse=True)
    assert_gradients(loss_of(*outputs), loss_of(*by_definition(*inputs)), inputs)
