from types import SimpleNamespace

import pytest

import fmhatune
from fmhatune.host import machine
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.launch.on_gpu import GpuKernel

_ON_A_CARD = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.dsl])


@pytest.fixture(params=[pytest.param(arch, marks=pytest.mark.dsl) for arch in ("sm90", "sm100")] + [_ON_A_CARD])
def place(request):
    """Where kernels run: in the emulator on each architecture, and on the card."""
    if request.param == "cuda":
        yield SimpleNamespace(device="cuda", arch=machine.gpu_arch(), load=GpuKernel)
    else:
        with fmhatune.emulating(request.param):
            yield SimpleNamespace(device="cpu", arch=request.param, load=EmulatedKernel)


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.dsl), _ON_A_CARD])
def device(request):
    """For tests of the public call's own code, where one architecture will do."""
    if request.param == "cuda":
        yield "cuda"
    else:
        with fmhatune.emulating("sm90"):
            yield "cpu"
