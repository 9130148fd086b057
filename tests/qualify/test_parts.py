"""Who is blamed for a failure, and the parts that touch real kernels."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fmhatune import emulator
from fmhatune.check.gate import PreparedCase
from fmhatune.devices.allocation_start import AtAllocationStart
from fmhatune.devices.gpu import Gpu
from fmhatune.devices.pool import Pool
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.measure.contender import OURS, Contender
from fmhatune.operations.operation import Case
from fmhatune.qualify.knob_values import KnobValues
from fmhatune.qualify.launch_folder import write_launch_folder
from fmhatune.qualify.problems import HEADLINE, PACKED
from fmhatune_kernels.family import Knob
from fmhatune_kernels.problem import Spec
from support.samples import default
from support.standins import CARD

SMALL, LARGE = Spec(64, "bf16", False), Spec(128, "bf16", False)
KNOBS = [Knob(name, (1, 2, 3), "") for name in "abc"]


def values_after(fails):
    """Three knobs of which 1 is the default, where a = 3 needs b = 3, after they were tried on two specs."""
    provider = SimpleNamespace(
        family=lambda _: SimpleNamespace(knobs=KNOBS),
        complete=lambda *_: dict.fromkeys("abc", 1),
        offers=lambda variant: variant.config["a"] < 3 or variant.config["b"] == 3,
    )
    values = KnobValues(provider, "sm100", SMALL, {})
    for spec in (SMALL, LARGE):
        values.try_on(
            spec,
            lambda configs, spec=spec: [
                SimpleNamespace(config=each, status="timeout" if fails(spec, **each) else "ok") for each in configs
            ],
        )
    return values


@pytest.mark.parametrize(
    ("fails", "left_out", "of_large"),
    [
        (lambda spec, a, b, c: False, set(), set()),
        (lambda spec, a, b, c: a == 3, {("a", 3)}, set()),
        (lambda spec, a, b, c: b == 3, {("b", 3)}, set()),  # which a = 3 needs, and is not blamed for
        (lambda spec, a, b, c: c == 1, {("c", 1)}, set()),  # the default's own
        (lambda spec, a, b, c: c == 1 or b == 2, {("c", 1), ("b", 2)}, set()),
        (lambda spec, a, b, c: c == 1 and spec == LARGE, set(), {("c", 1)}),
        (lambda spec, a, b, c: spec == SMALL, set(), set()),
    ],
)
def test_only_the_values_that_fail_are_left_out(fails, left_out, of_large):
    values = values_after(fails)
    assert (values.left_out, values.left_out_of[LARGE]) == (left_out, of_large)
    assert not fails(LARGE, **values.start(LARGE))


def test_a_kernel_that_takes_cards_down_is_stopped_after_two(script):
    script({"p_path=smem": {"check": "kill the card"}})
    Path("kernel.so").write_text('{"p_path": "smem"}')
    with closing(Pool([Gpu(replace(CARD, uuid=f"GPU-parts-{number}")) for number in range(3)])) as pool:
        assert "2 cards failed" in pool.check(HEADLINE, Contender(OURS, Path.cwd())).detail
        assert pool.size == 1


def test_the_packed_outputs_are_of_64_to_128_kib():
    sizes = [sum(seq for seq, _ in each.lengths) * each.heads * each.hd * 2 for each in PACKED]
    assert (min(sizes), max(sizes)) == (64 * 1024, 128 * 1024 - 256)


@pytest.mark.dsl
def test_a_real_kernel_passes_with_its_output_moved(compiler):
    kernel = EmulatedKernel(compiler.fetch(default("sm100", 64)).folder)
    case = PreparedCase(Case("small", replace(HEADLINE, seq=40, seq_k=40, batch=1)), torch.device("cpu"))
    assert case.run(AtAllocationStart(kernel)).status == "ok"
    assert AtAllocationStart(kernel)(case.call)["o"].storage_offset() == 0


@pytest.mark.dsl
@pytest.mark.parametrize(
    ("detail", "case"),
    [("strided, grouped heads: O is off", "strided, grouped heads"), ("no answer", "long and ragged")],
)
def test_a_failures_launch_folder_replays(compiler, detail, case):
    assert write_launch_folder(compiler.fetch(default("sm100", 64)).folder, HEADLINE, detail, Path("launch")) == case
    launch = emulator.load_launch(Path("launch"))
    assert not emulator.run(launch).findings
    assert launch.tensor("o").isfinite().all()
    assert "/" not in "".join(line for line in launch.ptx.splitlines() if ".file" in line)
