"""Which GPUs the tuner finds, with a stand-in for NVML's functions, and what it builds for them."""

import json
import tarfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from fmhatune.build.bundle import Bundle, write_bundle
from fmhatune.build.compiler import Compiler
from fmhatune.catalog.families import family_of
from fmhatune.catalog.space import is_legal
from fmhatune.estimate.analytic import estimated_tflops
from fmhatune.host import machine
from fmhatune.measure.telemetry import Telemetry
from fmhatune_kernels.problem import HEAD_SIZES, Problem, Spec

PROBLEM = Problem.of(64, 4096)
LOST = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
FORBIDDEN = pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)


def gpu(uuid, name="NVIDIA B200", capability=(10, 0), sms=148, **answers):
    """A handle, as the answers to NVML's questions about it. Any other question is not supported."""
    usual = {"UUID": uuid, "Name": name, "CudaComputeCapability": capability, "NumGpuCores": 128 * sms}
    return {**usual, "MemoryInfo": SimpleNamespace(total=180 * 2**30), "ClockInfo": 1650, **answers}


def sliced(uuid, *slices):
    """A GPU in MIG mode as a container sees it, with a slice in every second place."""
    whole = gpu(uuid, MigMode=[1, 1], MaxMigDeviceCount=7, MemoryInfo=FORBIDDEN, PowerUsage=900_000)
    whole |= {"TotalEnergyConsumption": 5000, "ComputeRunningProcesses": [1, 2, 3]}
    own = {"Name": "NVIDIA B200 MIG 1g.23gb", "MemoryInfo": SimpleNamespace(total=23 * 2**30)}
    own |= {"Attributes": SimpleNamespace(multiprocessorCount=18), "ComputeRunningProcesses": [1], "whole": whole}
    whole["slices"] = {2 * place + 1: {"UUID": each, **own} for place, each in enumerate(slices)}
    return whole


def answer(value):
    if isinstance(value, Exception):
        raise value
    return value


@pytest.fixture
def nvml(monkeypatch):
    """Gives a function that installs GPUs."""

    def install(*handles, visible=None, start=None, cuda=13_000):
        unsupported, missing = map(pynvml.NVMLError, (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NOT_FOUND))
        working = [each for each in handles if isinstance(each, dict)]
        by_uuid = {each["UUID"]: each for whole in working for each in (whole, *whole.get("slices", {}).values())}
        functions = {
            name: lambda handle, *_, name=name: answer(handle.get(name.removeprefix("nvmlDeviceGet"), unsupported))
            for name in dir(pynvml)
            if name.startswith("nvmlDeviceGet")
        } | {
            "nvmlInit": lambda: answer(start),
            "nvmlSystemGetDriverVersion": lambda: "580.1",
            "nvmlSystemGetCudaDriverVersion_v2": lambda: cuda,
            "nvmlDeviceGetCount": lambda: len(handles),
            "nvmlDeviceGetHandleByIndex": lambda index: answer(handles[index]),
            "nvmlDeviceGetHandleByUUID": by_uuid.get,
            "nvmlDeviceGetMigDeviceHandleByIndex": lambda whole, place: answer(whole["slices"].get(place, missing)),
            "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda part: part["whole"],
        }
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, name, function)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        machine.survey.cache_clear()

    yield install
    machine.survey.cache_clear()


@pytest.mark.parametrize(
    ("visible", "uuids", "fault"),
    [
        (None, "GPU-a GPU-c MIG-x MIG-y", "GPU 1 cannot be used: GPU is lost"),
        ("2,0", "GPU-c GPU-a", None),
        ("1,2", "GPU-c", "GPU 1 cannot be used: GPU is lost"),
        ("MIG-y", "MIG-y", None),
        ("3", "MIG-x", None),
        ("", "", None),
        ("0,-1,2", "GPU-a", None),
        (
            "GPU-b",
            "",
            "CUDA_VISIBLE_DEVICES has 'GPU-b', which names no working GPU; GPU 1 cannot be used: GPU is lost",
        ),
    ],
)
def test_the_cards_that_work_are_found(nvml, visible, uuids, fault):
    nvml(gpu("GPU-a"), LOST, gpu("GPU-c"), sliced("GPU-d", "MIG-x", "MIG-y"), visible=visible)
    assert [card.uuid for card in machine.cards()] == uuids.split()
    assert machine.unusable() == fault


@pytest.mark.parametrize(
    ("handles", "settings", "cause"),
    [
        ([gpu("GPU-a", MemoryInfo=LOST)], {}, "GPU 0 (NVIDIA B200) cannot be used: GPU is lost"),
        ([gpu("GPU-a", "NVIDIA A100", (8, 0))], {}, "GPU 0 (NVIDIA A100) cannot be used: it has arch sm80"),
        ([sliced("GPU-a")], {}, "MIG mode, with no slice"),
        ([gpu("GPU-a")], {"cuda": 12_080}, "too old for CUDA 13"),
        ([], {"start": pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)}, "version mismatch"),
    ],
)
def test_any_command_says_in_one_line_why_a_gpu_is_unusable(nvml, tune, handles, settings, cause):
    nvml(*handles, **settings)
    done = tune("query --json")
    assert (done.status, done.json) == (0, [])
    assert [cause in line for line in done.err.splitlines() if "GPU" in line] == [True]


def test_a_slice_has_its_own_memory_and_its_gpus_clock(nvml):
    nvml(sliced("GPU-a", "MIG-x"))
    assert machine.cards() == (machine.Card("NVIDIA B200 MIG 1g.23gb", "sm100", "580.1", "MIG-x", 23 * 2**30, 18),)
    telemetry = Telemetry("MIG-x")
    telemetry.read()
    timing = telemetry.beside([1.0])
    assert (timing.sm_clock_mhz, timing.power_w, timing.other_processes, telemetry.joules()) == ([1650], [900], 0, 0)


@pytest.mark.dsl
def test_a_gb300_is_used_and_estimated_with_its_own_sms(nvml):
    nvml(gpu("GPU-a", "NVIDIA GB300", (10, 3), sms=152))
    assert (machine.resolve_arch("auto"), machine.unusable()) == ("sm103", None)
    with closing(Compiler()) as compiler:
        family, config = compiler.family("sm103"), family_of("sm103").default(PROBLEM.spec)
    assert family.cost_of(PROBLEM.spec, config).chip.sms == 152
    assert family.source_hash == family_of("sm103").source_hash != family_of("sm100").source_hash
    assert estimated_tflops(family, PROBLEM, config) > estimated_tflops(family_of("sm100"), PROBLEM, config)


@pytest.mark.parametrize("hd", HEAD_SIZES)
def test_sm103s_defaults_are_legal(hd):
    family = family_of("sm103")
    specs = [Spec(hd, "bf16", causal, varlen=varlen) for causal in (False, True) for varlen in (False, True)]
    assert all(is_legal([family], spec, family.default(spec)) for spec in specs)


@pytest.mark.dsl
@pytest.mark.slow
def test_an_sm103_default_passes_the_gate(tune, no_gpu):
    result = tune("check --hd 64 --seq 4k --arch sm103 --json").json
    assert (result["arch"], result["status"], result["evidence"]) == ("sm103", "ok", "emulated")


def fake_fa4(arch, problem, sm_count=148):
    folder = Path(f"{sm_count:032}")
    folder.mkdir(exist_ok=True)
    for name in ("kernel.so", "call.json"):
        (folder / name).write_text(str(sm_count))
    return folder


def test_a_bundle_holds_fa4_for_each_usual_card_and_owns_up_to_any_other(no_gpu):
    provider = SimpleNamespace(fetch_fa4=fake_fa4, dsl_version="4.9.0", family_name=None)
    write_bundle(Path("b"), provider, [], {("sm100", PROBLEM): fake_fa4("sm100", PROBLEM)})
    bundle = Bundle(Path("b"))
    for sms, built_for in {None: "148", 148: "148", 152: "152", 160: "152"}.items():
        assert (bundle.fetch_fa4("sm100", PROBLEM, sms) / "kernel.so").read_text() == built_for
        assert bool(bundle.fa4_handicap("sm100", PROBLEM, sms)) == (sms == 160)
    with tarfile.open("b") as tar:
        assert json.load(tar.extractfile("manifest.json"))["fa4"][-1]["sm_count"] == 148
