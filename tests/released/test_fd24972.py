"""What users stored with release fd24972, or wrote against it."""

import json
import platform
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import fmhatune
from fmhatune import emulator

FROZEN = Path(__file__).with_name("fd24972")
CAUSAL = "--hd 64 --seq 512 --causal"
EXTRAS = "--window 100,0 --softcap 30 --varlen --batch 3 --heads 4 --kv-heads 2"
native_code = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels' host code is for x86-64")


@pytest.fixture(autouse=True)
def copies(away_from_the_checkout):
    shutil.copytree(FROZEN, ".", dirs_exist_ok=True)


def assert_causal_attention(o, q, k, v):
    wide = (tensor.transpose(1, 2).double() for tensor in (q, k, v))
    expected = scaled_dot_product_attention(*wide, is_causal=True).transpose(1, 2)
    assert (o - expected).norm() <= 0.004 * expected.norm()


def inputs(device="cpu"):
    return torch.randn(3, 1, 150, 2, 64, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)


def test_the_database_opens_whole_and_unchanged(tune, no_gpu):
    results = tune("query --json").json
    assert sorted(result["evidence"] for result in results) == ["emulated"] * 4 + ["measured"] * 48
    assert len(fmhatune.results()) == 52
    assert len(tune("query --json --window 100,0 --causal --softcap 30 --varlen").json) == 2
    exported = tune("export --gpu H200 --arch sm90 --json --out again.json").json
    for result in exported["results"]:  # These fields are all that an export has gained since.
        del result["gb_per_s"], result["memory_bound"], result["read_gb_per_s"], result["share_of_bandwidth"]
        assert result["stale"].startswith("source_hash")  # The kernel has changed since it was measured.
        result["stale"] = None
    for shape in (shape for table in exported["tables"] for shape in table["shapes"]):
        del shape["gb_per_s"]
    assert exported == json.loads(Path("configs.json").read_text())
    assert tune("merge results.db --db merged.db --json").json["added"] == 52
    assert tune("query --json --db merged.db").json == results
    assert Path("results.db").read_bytes() == (FROZEN / "results.db").read_bytes()


@native_code
def test_the_bundle_is_tuned_from_into_the_database(tune, no_gpu):
    before = tune("query --json").json
    for problem in (CAUSAL, f"{CAUSAL} {EXTRAS}"):
        assert tune(f"fmha {problem} --bundle kernels.bundle --label new --json").json["best"]["status"] == "ok"
    assert [result for result in tune("query --json").json if result["label"] != "new"] == before
    exported = tune("export --label new --with-kernels --bundle kernels.bundle --out new.json --json").json
    frozen = json.loads(Path("deploy/table.json").read_text())
    digests = [[table["configs"][0]["kernel"]["sha256"] for table in each["tables"]] for each in (exported, frozen)]
    assert digests[0] == digests[1]


@native_code
@pytest.mark.dsl
@pytest.mark.parametrize("export", ["configs.json", "deploy/table.json"])
def test_an_export_serves_a_call(export):
    q, k, v = inputs()
    assert callable(fmhatune.load(export))
    assert_causal_attention(fmhatune.emulate(q, k, v, arch="sm90", causal=True, config=export), q, k, v)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*was ranked by estimates")
def test_the_exported_kernels_run_on_a_card():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the kernels are for SM90")
    attend, (q, k, v) = fmhatune.load("deploy/table.json"), inputs("cuda")
    starts = torch.tensor([0, 60, 150], dtype=torch.int32, device="cuda")
    for _ in range(2):
        assert_causal_attention(attend(q, k, v, causal=True), q, k, v)
        o = attend.varlen(q[0], k[0], v[0], starts, starts, 90, 90, causal=True, window=(100, 0), softcap=1e6)
        for rows in (slice(60), slice(60, 150)):
            assert_causal_attention(o[None, rows], q[:, rows], k[:, rows], v[:, rows])


def test_the_launch_folder_runs(tune):
    assert tune("emulate launch --out after --strict --json").json["findings"] == []
    assert_causal_attention(*map(emulator.load_launch(Path("after")).tensor, "oqkv"))


@pytest.mark.dsl
def test_a_users_family_with_extras_goes_on_from_its_stored_result(tune, no_gpu):
    problem = f"--hd 32 --seq 512 --causal {EXTRAS} --family own_family.py"
    exported = tune(f"export {problem} --with-kernels --out own.json --json").json
    assert exported["tables"][0]["configs"][0]["kernel"]["sha256"]
    trials = tune(f"fmha {problem} --trials 2 --json").json["trials"]
    assert [(trial["config"]["warps"], trial["status"]) for trial in trials] == [(4, "ok"), (8, "ok")]
    assert len(tune("query --json --family own_family.py").json) == 2
