import json
import warnings
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest

import fmhatune
from fmhatune.deploy import schema
from fmhatune.deploy.cover import cover
from fmhatune.deploy.table import read_table
from fmhatune.errors import UsageError
from fmhatune.records import Standing
from fmhatune.runtime.sources import Exported
from fmhatune_kernels.problem import Problem
from support.stored import STUDY, add

ROOT = Path(__file__).parents[2]
FEW = "--config {} --set tile_n=64,96,128"
SCHEMA = json.loads((Path(fmhatune.__file__).parent / "export.schema.json").read_text())


def test_a_few_configs_cover_the_shapes_and_a_rule_serves_the_rest(tune, no_gpu):
    times = {512: (100, 110, 103), 1024: (100.5, 108, 100), 8192: (112, 100, 104), 16384: (115, 100, 105)}
    for seq, row in times.items():
        for tile_n, us in zip((64, 192, 128), row, strict=True):
            add(replace(STUDY, problem=Problem.of(64, seq)), config={"tile_n": tile_n}, time_us=us, score_us=us)
    jsonschema.validate(tune("export --out table.json --json").json, SCHEMA)
    table = read_table(Path("table.json"))
    expected = {1: 128, 400: 64, 512: 64, 1300: 128, 5000: 128, 8192: 192, 9000: 192, 40000: 192}
    assert {seq: table.choose(Problem.of(64, seq)).config["tile_n"] for seq in expected} == expected
    assert table.choose(Problem.of(64, 512, causal=True)) is None


@pytest.mark.parametrize(("long_turns", "expected"), [(True, [64, 192]), (None, [128, 128])])
def test_a_tie_in_short_turns_does_not_displace_the_winner_of_long_ones(tune, no_gpu, long_turns, expected):
    winners = {Problem.of(64, 1024): 64, Problem.of(64, 8192): 192}
    for problem, tile_n in winners.items():
        study = replace(STUDY, problem=problem, long_turns=long_turns)
        add(study, config={"tile_n": tile_n}, score_us=100.0, standing=Standing(99, 101, tied=True))
        add(study, config={"tile_n": 128}, score_us=99.9)
    assert tune("export --out table.json").status == 0
    table = read_table(Path("table.json"))
    assert [table.choose(problem).config["tile_n"] for problem in winners] == expected


def test_there_are_at_most_four_unless_a_shape_would_have_none():
    assert len(cover([{str(key): 1 + abs(key - n) / 10 for key in range(9)} for n in range(9)])) == 4
    assert len(cover([{str(n): 1.0} for n in range(6)])) == 6


@pytest.fixture
def exported(tune, script):
    assert tune(f"fmha --hd 64 --seq 1k,4k {FEW}").status == 0
    jsonschema.validate(tune("export --with-kernels --out deploy/table.json --json").json, SCHEMA)
    return Path("deploy").rename("moved") / "table.json"


def test_an_export_with_kernels_moves_and_never_compiles(exported):
    source, problem = Exported(read_table(exported)), Problem.of(64, 3000)
    library = source.library("sm90", "NVIDIA Stand-in", problem).path
    assert json.loads(library.read_text()) == source.config("sm90", None, problem)
    with pytest.raises(UsageError, match="no kernel for hd 128"):
        source.library("sm90", "NVIDIA Stand-in", Problem.of(128, 3000))
    library.write_text("other code")
    with pytest.raises(ValueError, match="damaged"):
        fmhatune.load(exported)


def test_another_architecture_is_refused_and_another_card_warned_of_once(exported):
    source, problem = Exported(read_table(exported)), Problem.of(64, 3000)
    with pytest.raises(ValueError, match="for arch sm90, not sm100"):
        source.library("sm100", "NVIDIA B200", problem)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            source.library("sm90", "NVIDIA H200", problem)
    assert ["H200" in str(warning.message) for warning in caught] == [True]


def test_kernels_of_another_source_are_not_exported_as_the_measured_ones(tune, script):
    add(replace(STUDY, source_hash="older"))
    done = tune("export --with-kernels --out table.json")
    assert (done.status, "source_hash older" in done.err, Path("table.json").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 3', "newer"),
        ('"tables"', '"chairs"', "lacks 'tables'"),
        ('"default": 0', '"default": -1', "damaged"),
        ('"file": "', '"file": "../', "beside it"),
        ("{", "", "damaged"),
    ],
)
def test_a_damaged_export(exported, old, new, cause):
    exported.write_text(exported.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=cause):
        fmhatune.load(exported)


@pytest.mark.usefixtures("no_gpu")
def test_an_export_that_drops_problems_keeps_the_old_table(tune):
    add()
    add(replace(STUDY, problem=Problem.of(128, 1024)))
    for number in (1, 2):
        assert "kept" not in tune("export --out configs/t.json").err
        whole = Path("configs/t.json").read_bytes()
        said = tune("export --hd 64 --seq 4k --out configs/t.json").err
        assert f"drops 1 of the 2 problem(s) of the old one, so the old file is kept as configs/t.json.{number}" in said
        assert Path(f"configs/t.json.{number}.old").read_bytes() == whole
    assert list(Path("configs").glob("*.json")) == [Path("configs/t.json")]


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(("old", "new"), [("NVIDIA H100", "NVIDIA H200"), ('"version": 1', '"version": 3')])
def test_a_table_of_another_card_or_version_is_kept(tune, old, new):
    add()
    Path("t.json").write_text(text := tune("export --json").out.replace(old, new))
    assert "kept as t.json.1.old" in tune("export --out t.json").err
    assert Path("t.json.1.old").read_text() == text


def test_a_kept_table_still_has_its_kernels(tune, exported):
    assert "drops the kernels" in tune(f"export --out {exported}").err
    kept = Exported(read_table(Path(f"{exported}.1.old")))
    assert kept.library("sm90", "NVIDIA Stand-in", Problem.of(64, 3000)).path.is_file()


def test_kernels_exported_through_a_link_load_by_both_names(tune, exported):
    Path("link.json").symlink_to("elsewhere/table.json")
    assert tune("export --with-kernels --out link.json").status == 0
    for name in ("link.json", "elsewhere/table.json"):
        assert Exported(read_table(Path(name))).library("sm90", "NVIDIA Stand-in", Problem.of(64, 3000)).path.is_file()


def _with_knobs(tune, knobs, **fields):
    """An export of two kinds of kernel, whose first config has the knobs."""
    add()
    add(replace(STUDY, problem=Problem.of(128, 1024)))
    export = tune("export --json").json | fields
    export["tables"][0]["configs"][0]["config"] |= knobs
    del export["results"][1:]
    Path("t.json").write_text(json.dumps(export))


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(
    ("knobs", "fields"),
    [
        ({"tile_n": 7}, {}),
        ({"tile_n": [128]}, {}),
        ({"tiles": 1}, {}),
        ({"tile_n": 0}, {"source_hash": "older"}),
        ({"tile_n": "many"}, {"source_hash": "older"}),
    ],
)
def test_impossible_knob_values_are_refused(tune, knobs, fields):
    _with_knobs(tune, knobs, **fields)
    with pytest.raises(ValueError, match=r"t\.json has an impossible config"):
        fmhatune.load("t.json")
    done = tune("space --hd 64 --seq 4k --arch sm90 --config t.json")
    assert (done.status, done.err.count("\n"), "impossible config" in done.err) == (2, 1, True)


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize("fields", [{"source_hash": "older"}, {"cpu": "x86_64"}, {"family": "own"}])
def test_values_that_we_cannot_judge_are_left_alone(tune, fields):
    _with_knobs(tune, {"tile_n": 7}, **fields)
    assert read_table(Path("t.json")).choose(STUDY.problem).config["tile_n"] == 7


def test_the_shipped_tables_keep_to_the_schema():
    paths = list((ROOT / "configs").glob("*.json"))
    assert paths
    for path in paths:
        jsonschema.validate(json.loads(path.read_text()), SCHEMA)


def test_the_schema_follows_the_problems_declaration():
    assert schema.as_declared() == SCHEMA, "run: python -m fmhatune.deploy.schema"
