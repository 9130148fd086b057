import pytest

from fmhatune.host import machine
from support.samples import FAULTY

pytestmark = pytest.mark.gpu


def test_a_search_measures_stores_and_exports(tune, bundle_flags):
    problem = "--hd 64 --seq 700 --batch 1 --heads 4 --kv-heads 2 --causal --lse --timing rested"
    done = tune(f"fmha {problem} --trials 3 --json", *bundle_flags)
    assert [(trial["status"], trial["evidence"]) for trial in done.json["trials"]] == [("ok", "measured")] * 3
    assert {"cudnn", "flash"} <= {peer["name"] for peer in done.json["peers"] if peer["tflops"]}
    assert tune(f"export {problem} --json").json["results"] == [done.json["best"]]


@pytest.mark.skipif(machine.gpu_arch() != "sm90", reason="the faulty kernels are built for SM90")
def test_real_faults_each_cost_one_variant(tune, bundle_flags):
    source = ["--bundle", bundle_flags[1].with_suffix(".faulty.bundle")] if bundle_flags else ["--family", FAULTY]
    done = tune("fmha --hd 64 --seq 256 --batch 1 --heads 2 --timeout 2s --json", *source)
    outcomes = {(trial["config"]["fault"], trial["status"]) for trial in done.json["trials"]}
    assert outcomes == {
        ("none", "ok"),
        ("bad_access", "crashed"),
        ("half_the_rows", "wrong"),
        ("slow", "timeout"),
        ("compiler_abort", "build_failed"),
    }
    assert (len(done.json["trials"]), done.json["best"]["config"]["fault"]) == (10, "none")
