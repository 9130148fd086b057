from pathlib import Path

import pytest

from fmhatune.host import machine
from support import functions

pytestmark = pytest.mark.gpu
EXAMPLES = Path(__file__).parents[2] / "examples"
PROBLEM = "--hd 64 --seq 700 --batch 4 --heads 8 --causal --timing rested"


@pytest.fixture(autouse=True)
def no_built_in_peers(monkeypatch):
    monkeypatch.setattr("fmhatune.search.final.PEERS", ())


@pytest.mark.parametrize(
    ("example", "package", "knob"),
    [("triton_attention.py", "triton", "tile_m=128"), ("fa4_options.py", "flash-attn-4", "tile_m=0")],
    ids=["triton", "fa4"],
)
def test_an_example_tunes_end_to_end(tune, example, package, knob):
    if not machine.installed(package):
        pytest.skip(f"needs {package}")
    found = tune(
        f"fmha {PROBLEM} --trials 3 --set {knob} --json --family", EXAMPLES / example, "--peer", EXAMPLES / example
    ).json
    assert [trial["status"] for trial in found["trials"]] == ["ok"] * 3, [trial["detail"] for trial in found["trials"]]
    assert (found["best"]["evidence"], found["best"]["final"] is not None) == ("measured", True)
    (itself,) = found["peers"]
    assert (itself["status"], itself["detail"].startswith("its best stored config")) == ("ok", True)


def test_peers_that_are_wrong_or_hang_are_reported_and_not_ranked(tune, bundle_flags):
    expected = {
        "unmasked": "wrong",
        "keeps_its_answer": "wrong",
        "waits_for_the_card": "crashed",
        "hangs": "timeout",
        "plain": "ok",
    }
    peers = [word for name in expected for word in ("--peer", f"{functions.__file__}:{name}")]
    found = tune(f"bench {PROBLEM} --timeout 5s --json", *peers, *bundle_flags).json
    assert found["best"]["status"] == "ok", found["best"]["detail"]
    assert {peer["name"].partition(":")[2]: peer["status"] for peer in found["peers"]} == expected
    assert [peer["name"] for peer in found["peers"] if peer["speedup"]] == [found["better_peer"]]
    assert all("CUDA graph" in peer["detail"] for peer in found["peers"][1:3])
