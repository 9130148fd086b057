"""`tune qualify` on stand-in cards, which run in real workers and really hang and die there."""

import getpass
import json
import signal
import socket
import subprocess
import sys
import tarfile
import time
from concurrent.futures import wait
from dataclasses import replace
from pathlib import Path

import pytest

from fmhatune.catalog.families import family_of
from fmhatune.catalog.space import is_legal, spell
from fmhatune.deploy.table import read_table
from fmhatune.host import machine
from fmhatune.qualify import steps
from fmhatune.qualify.model_check import ModelCheck
from fmhatune.qualify.problems import GRID, HEADLINE, ONE_FOR_EACH_SPEC, PACKED
from fmhatune.qualify.workspace import Workspace
from fmhatune.store.results import Store
from support.processes import environment, started_with
from support.standins import CARD

pytestmark = pytest.mark.dsl


def narrowed(arch):
    """Flags that leave a small space, and a value in it that no default has, whatever the generator's knobs are."""
    family = family_of(arch)
    defaults = [family.default(problem.spec) for problem in (*ONE_FOR_EACH_SPEC, *PACKED)]
    kept = {knob.name: {each[knob.name] for each in defaults} for knob in family.knobs}
    name, value = next(
        (knob.name, value)
        for knob in family.knobs
        for value in knob.values
        if knob.name != "p_path"
        and value not in kept[knob.name]
        and is_legal([family], HEADLINE.spec, {**defaults[0], knob.name: value})
    )
    kept[name].add(value)
    del kept["p_path"]
    return " ".join(f"--set {knob}={','.join(map(spell, values))}" for knob, values in kept.items()), name, value


def members(path):
    with tarfile.open(path) as tar:
        assert {(each.uname, each.uid) for each in tar} == {("", 0)}
        return {each.name: tar.extractfile(each).read() for each in tar}


@pytest.fixture
def cards(script, monkeypatch):
    def install(count, arch):
        here = tuple(replace(CARD, arch=arch, uuid=f"GPU-qualify-{number}") for number in range(count))
        monkeypatch.setattr(machine, "cards", lambda: here)

    monkeypatch.setattr(Workspace, "launch_writer", "support.standins:write_launch_folder")
    monkeypatch.setattr(ModelCheck, "model", "support.standins:modelled_cycles")
    return install


@pytest.mark.slow
def test_eight_cards_of_which_one_dies_and_a_value_that_hangs(tune, script, cards, monkeypatch):
    cards(8, "sm100")
    flags, knob, value = narrowed("sm100")
    script({f"{knob}={value}": {"check": "hang"}, "p_path=smem": {"us": 120.0}})
    monkeypatch.setenv("DYING_CARD", "GPU-qualify-0")
    command = f"qualify --time 20m --trials 2 --timeout 5s --jobs 2 {flags} --json --out out.tar.gz"
    done = tune(command)
    found, (only_run,) = done.json, done.json["runs"].values()
    assert (done.status, only_run["ending"]) == (1, "finished")
    assert not any(step["errors"] for step in only_run["steps"])
    assert [bool(card["error"]) for card in only_run["cards"]] == [True] + [False] * 7
    assert found["knobs"]["left_out"] == [f"{knob}={spell(value)}"]
    # Another value may be legal only beside it, so it can hang more than once, but only on the first problem.
    failed = [each["result"] for each in found["failures"]]
    assert all(each["problem"] == HEADLINE.to_json() for each in failed)
    assert {(each["config"][knob], each["status"]) for each in failed} == {(value, "timeout")}
    assert found["cells"].keys() == set(map(str, GRID))
    assert all(cell["peers"][0]["speedup"] for cell in found["cells"].values())
    assert found["p_path"][str(HEADLINE)]["answer"] == "tmem"
    assert [each["passed"] == each["variants"] > 0 for each in found["packed"].values()] == [True] * len(PACKED)

    best = found["cells"][str(HEADLINE)]["best"]
    cycles = [each["measured_cycles"] for each in found["model"].values() if each["problem"] == best["problem"]]
    assert min(cycles) == round(best["time_us"] * 1755)

    files = members("out.tar.gz")
    assert "The median error is" in files["summary.md"].decode()
    assert json.loads(files[f"{found['failures'][0]['launch']['folder']}/kernel.ptx"])[knob] == value
    assert f"{knob}={spell(value)}" in files["summary.md"].decode()
    Path("export.json").write_bytes(files["export.json"])
    assert len(read_table(Path("export.json")).by_spec) == len(ONE_FOR_EACH_SPEC)
    assert not Path("out.tar.gz.work").exists()

    assert tune("merge out.tar.gz --json").json["added"] == found["results"]
    assert sum(result.config[knob] == value for result in Store("results.db").results()) == len(failed)

    cards(1, "sm100")
    Path("GPU-qualify-0.dead").unlink()
    resumed = tune(command).json  # Its one card would die in any check.
    assert (resumed["results"], resumed["cells"], len(resumed["runs"])) == (found["results"], found["cells"], 2)
    assert [each["ending"] for each in resumed["runs"].values()] == ["finished"] * 2


def test_the_time_ends_a_hang_and_the_archive_names_no_host_user_or_path(tune, script, cards, monkeypatch, tmp_path):
    cards(2, "sm90")
    flags, knob, value = narrowed("sm90")
    script({f"{knob}={value}": {"check": "tell"}, "p_path=smem": {"check": "hang"}})

    def seconds_left(turn):
        """The time is up once a kernel has failed and another hangs."""
        return 0 if Path("hung.pid").exists() and any(Path().glob("out.work/failures/*")) else 600

    monkeypatch.setattr(steps.Turn, "seconds_left", property(seconds_left))
    monkeypatch.setattr(steps, "wait", lambda running, _, until: wait(running, 0.1, until))
    done = tune(f"qualify --time 20m --timeout 10m --jobs 2 {flags} --json --out out")
    (only_run,) = done.json["runs"].values()
    assert only_run["ending"] == "out of time"
    assert [step["state"] for step in only_run["steps"][:2]] == ["cut short", "not reached"]
    assert not Path("/proc", Path("hung.pid").read_text()).exists()
    assert [each["result"]["detail"] for each in done.json["failures"]] == [
        "RuntimeError: <name>@<name> cannot load <path>"
    ]
    everything = b"".join(members("out").values())
    assert not any(
        text.encode() in everything for text in (f"{getpass.getuser()}@", f"@{socket.gethostname()}", str(tmp_path))
    )


def test_a_terminated_run_leaves_its_archive_and_no_process(tmp_path):
    env = {**environment(tmp_path / "cache"), "STAND_IN": json.dumps({"p_path=rmem": {"check": "hang"}})}
    with subprocess.Popen([sys.executable, "-m", "support.killable", "qualify", "--jobs", "1"], env=env) as process:
        while process.poll() is None and not Path("hung.pid").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, started_with(env)) == (130, [])
    (only_run,) = json.loads(members("qualify.tar.gz")["qualify.json"])["runs"].values()
    assert only_run["ending"] == "interrupted"


def test_a_bundle_built_with_no_gpu_serves_every_step(tune, cards, monkeypatch):
    flags, _, _ = narrowed("sm100")
    cards(0, "sm100")
    assert "--build" in tune("qualify").err
    assert tune(f"qualify --build --arch sm100 --trials 2 {flags} --out kernels").status == 0
    cards(1, "sm100")
    monkeypatch.setenv("CC", "no-compiler-here")
    done = tune(f"qualify --bundle kernels --trials 1 {flags} --json")
    assert done.status == 0
    assert [len(done.json[section]) for section in ("cells", "p_path", "packed")] == [18, 6, 3]
    assert (done.json["knobs"]["left_out"], done.json["knobs"]["unproven"]) == ([], [])


def test_other_files_are_neither_resumed_nor_merged(tune, cards):
    cards(1, "sm90")
    Path("notes").write_text("mine")
    with tarfile.open("other.tar.gz", "w:gz") as tar:
        tar.add("notes")
    Path("cut.tar.gz").write_bytes(Path("other.tar.gz").read_bytes()[:-9])
    for line in ("qualify --out notes", "qualify --out other.tar.gz", "merge other.tar.gz", "merge cut.tar.gz"):
        done = tune(line)
        assert (done.status, done.err.count("\n"), "not from `tune qualify`" in done.err) == (2, 1, True)
    assert sorted(path.name for path in Path().iterdir()) == ["cut.tar.gz", "notes", "other.tar.gz"]
