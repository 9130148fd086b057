"""What the views say, apart from any front."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

import fmhatune
from fmhatune.catalog.families import families_of, family_of
from fmhatune.catalog.suites import SUITES
from fmhatune.host import machine
from fmhatune.records import Resources, Result, Variant
from fmhatune.report import commands, names, page
from fmhatune.report.views import Views
from fmhatune.store.results import Run, Store
from fmhatune_kernels.problem import FIELDS, Problem
from support.standins import CARD
from support.stored import STUDY, add

OF_EACH_KIND = [STUDY.problem, SUITES["serving"][-1], SUITES["training"][0]]


def sections_of(views, problem):
    card = next(iter(views.cards.values()))
    key = next(key for key, study in card.studies.items() if study.problem == problem)
    return key, {section.anchor: section for section in views.problem(key)}


def commands_of(sections):
    return [shlex.split(command.line) for section in sections for command in section.commands]


def test_every_shipped_variant_has_one_speed_and_only_finalists_an_interval(shipped):
    views, frame = Views(shipped), fmhatune.results(shipped).query("evidence == 'measured' and status == 'ok'")
    in_tables, intervals = [], 0
    for card in (card for card in views.cards.values() if card.kind != "emulated"):
        for key in card.studies:
            table = next(section for section in views.problem(key) if section.anchor == "variants").tables[0]
            assert table.iloc[:, 1].is_monotonic_decreasing
            in_tables += list(table.iloc[:, 1])
            intervals += table["95% interval"].count()
    in_frame = frame.gb_per_s.where(frame.memory_bound, frame.tflops)
    assert sorted(in_tables) == pytest.approx(sorted(in_frame), abs=0.051)
    assert intervals == frame.finalist.sum()


def test_the_shipped_results_fill_every_view(shipped):
    _, sections = sections_of(Views(shipped), Problem.of(64, 4096))
    assert [len(sections[anchor].figures) for anchor in ("variants", "p-path", "knobs")] == [2, 1, 4]
    assert "P in registers wins 7 of 7 matched pairs" in sections["p-path"].note
    assert len(sections["why"].figures) == 2


def test_a_final_with_many_entrants_adds_a_figure_of_their_energy(h200):
    _, sections = sections_of(Views(h200), Problem.of(64, 4096))
    *others, last = sections["knobs"].figures
    assert (len(others), last["layout"]["xaxis"]["title"]["text"]) == (4, "joules a call (finalists)")


def test_the_shipped_blackwell_study_is_modelled_and_has_both_p_paths(shipped, tune):
    views = Views(shipped)
    (card,) = [card for card in views.cards.values() if card.name.startswith("Blackwell")]
    sections = {section.anchor: section for section in views.problem(card.first)}
    assert (card.kind, sections["best"].facts[0].unit) == ("emulated", "estimated TFLOP/s")
    assert set(sections["p-path"].tables[0].p_path) == {"tmem", "smem"}
    assert all(words in sections["p-path"].note for words in (" wins ", "loses because"))
    assert all(each[1].figures for each in views.each_variant(card.first, views.variants(card.first)).values())
    assert tune("best --hd 64 --seq 4k --json").json["evidence"] == "measured"


def test_a_decode_is_in_gb_per_s_and_its_families_share_a_card(decoded, tune):
    views = Views(decoded)
    (card,) = views.cards.values()
    (key,) = card.studies
    answer = views.answer(key)
    assert answer.title == "decode, hd 128, 1 over 8k, batch 16, 32/8 heads"
    assert (answer.facts[0].value, answer.facts[0].unit) == ("3999.5", "GB/s")
    assert "91% of the measured bandwidth, 4,400" in answer.facts[0].notes
    assert list(views.variants(key).values()) == ["1. the best", "2. splits=1", "3. generator=forward tile_n=128"]
    (overview,) = views.overview(card.id)
    assert overview.figures[0]["layout"]["shapes"][0]["x0"] == 4400
    assert tune("query").out.count("GB/s") == 2
    assert "3999.5" in tune("query").out


def test_a_peer_may_have_any_name_and_one_with_no_speed_is_explained(decoded):
    views = Views(decoded)
    (card,) = views.cards.values()
    answer = views.answer(card.first)
    leads = {fact.label: fact.value[:4] for fact in answer.facts[1:]}
    assert leads == {
        "Behind <b>mine.py:f": "0.90",
        "Level with FlashAttention-3": "1.01",
        "Lead over FlashAttention-4": "1.25",
    }
    assert "torch flash was not raced (unavailable): it has no such kernel" in answer.remarks
    (overview,) = views.overview(card.id)
    colours = {trace["name"]: trace["marker"]["color"] for trace in overview.figures[0]["data"]}
    assert (len(set(colours.values())), "&lt;b&gt;mine.py:f" in colours) == (4, True)
    assert overview.tables[0]["lead over the best peer"].item() == 0.9


def test_a_backward_pass_is_apart_from_the_forward_and_counts_its_own_work(no_gpu):
    for backward in (False, True):
        add(replace(STUDY, problem=Problem.of(64, 4096, backward=backward)), time_us=1000.0)
    views = Views("results.db")
    forward, backward = views.overview(next(iter(views.cards)))
    assert forward.tables[0].iloc[0, :2].tolist() == ["hd 64, 4k", 549.8]
    assert backward.tables[0].iloc[0, :2].tolist() == ["backward, hd 64, 4k", pytest.approx(2.5 * 549.8, abs=0.2)]
    assert "five GEMMs" in backward.note


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_every_built_in_family_has_every_view_and_no_knob_hides_a_column(no_gpu, arch):
    for family in families_of(arch):
        problem = next(problem for problem in OF_EACH_KIND if not family.lacks(problem.spec))
        config = family.default(problem.spec)
        plan, study = family.plan(problem.spec, config), replace(STUDY, problem=problem, arch=arch)
        took, study = (
            Resources(plan.smem_bytes, plan.tmem_columns, 128, 0),
            replace(study, source_hash=family.source_hash),
        )
        Store("results.db").add(Run.start(study), Result(study, config, "ok", "measured", took, 100.0))
    views = Views("results.db")
    (card,) = views.cards.values()
    for key in card.studies:
        for variant in views.variants(key):
            knobs = page.answer(views, f"problem/{key}/{variant}")["sections"][0]["tables"][0]["data"]
            assert all(meaning for *_, meaning in knobs)
        assert page.answer(views, f"problem/{key}")["sections"][0]["config"]
    assert set(views.frame(card.id).heads) == set(fmhatune.results().heads) == {each.heads for each in OF_EACH_KIND}


def test_the_page_opens_on_this_machines_card_or_else_on_the_readmes_problem(no_gpu, monkeypatch):
    add()
    add(replace(STUDY, gpu=CARD.name, problem=Problem.of(128, 1024)))
    add(replace(STUDY, gpu="the latest", problem=Problem.of(128, 1024)))
    for here, first in (((), STUDY.gpu), ((CARD,), CARD.name)):
        monkeypatch.setattr(machine, "cards", lambda here=here: here)
        assert next(iter(Views("results.db").cards.values())).name.startswith(first)


def test_a_knob_that_was_never_changed_alone_is_not_blamed(no_gpu):
    for us, p_path, buffers in ((100.0, "rmem", 1), (125.0, "smem", 1), (200.0, "smem", 2)):
        add(config={"p_path": p_path, "buffers": buffers, "stages": buffers}, time_us=us)
    _, sections = sections_of(Views("results.db"), STUDY.problem)
    assert list(sections["knobs"].tables[0].costs) == ["20%", "up to 50%", "up to 50%"]
    assert sections["knobs"].note.startswith("p_path matters most: the slower choice costs 20%, in 1 matched pair.")


def test_every_field_shows_in_a_name_and_is_a_part():
    base = Problem.of(128, 4096, backward=False)
    values = {"size": 2, "head_size": 64, "flag": True, "window": (5, 0), "cap": 30.0}
    changes = [{name: each.choices[-1] if each.choices else values[each.kind]} for name, each in FIELDS.items()]
    changes = [change | {"kv_heads": 2} if "heads" in change else change for change in changes]
    changes = [change | {"backward": True} if "deterministic" in change else change for change in changes]
    problems = list({base, *(replace(base, **change) for change in changes), *SUITES["serving"]})
    assert len(set(map(names.short_name, problems))) == len(problems)
    assert len(set(zip(*(part["of_each"] for part in names.parts_of(problems)), strict=True))) == len(problems)


def test_two_variants_make_no_scatter_and_a_memory_map_names_its_rows(emulated):
    views = Views(emulated)
    key, sections = sections_of(views, STUDY.problem)
    assert {trace["type"] for section in sections.values() for f in section.figures for trace in f["data"]} == {"bar"}
    assert "The pace is set by the special-function unit" in sections["why"].note
    assert "not measured" in sections["why"].note
    panel = {section.anchor: section for section in views.variant(key, list(views.variants(key))[1])}
    rows = [row for figure in panel["memory"].figures for row in figure["data"][0]["y"]]
    assert {"S", "O", "K", "V", "P", "barriers"} <= {row.partition(":")[0] for row in rows}


def test_the_commands_shown_run_as_they_are(tune, script, monkeypatch):
    monkeypatch.setattr(commands, "_MORE_TRIALS", 1)
    db = Path("a folder", "new.db")
    (first,) = commands_of([Views(db).empty])
    more = ["--trials", 2, "--timing", "rested", "--label", "it's; mine", "--set", "p_path=rmem"]
    assert tune("", *first[1:], *more).status == 0
    views = Views(db)
    key, sections = sections_of(views, STUDY.problem)
    shown = commands_of([*sections.values(), *views.variant(key, next(iter(views.variants(key))))])
    monkeypatch.chdir(db.parent)
    # The stand-ins have no PTX for `tune explain`, which test_the_model_fills_the_views runs.
    lines = {tuple(words[words.index("tune") + 1 :]) for words in shown if "explain" not in words}
    assert sorted(line[0] for line in lines) == ["ablate", "bench", "check", "export", "fmha"]
    for line in sorted(lines, reverse=True):
        done = tune("", *line, *(["--trials", 1, "--pairs", 0] if line[0] == "ablate" else []))
        assert (done.status, line[0] == "check" or "rested timing" in done.out) == (0, True), done.err
    assert len(tune("query --json --db new.db --label", "it's; mine").json) == 2 + 1
    assert not list(Path("..").rglob("results.db"))


@pytest.mark.dsl
def test_the_model_fills_the_views(tune, no_gpu):
    study = replace(STUDY, problem=Problem.of(128, 256, batch=1))
    result = add(study, config=family_of("sm90").default(study.problem.spec))  # Other tests compile this too.
    views = Views("results.db")
    key, before = sections_of(views, study.problem)
    assert (before["why"].can_model, before["why"].figures) == (True, [])
    views.model(key, result.id)
    (explain,) = commands_of([before["why"]])
    assert tune("", *explain[1:]).status == 0
    unsaved, stored = (sections_of(each, study.problem)[1]["why"] for each in (views, Views("results.db")))
    assert (stored.note, stored.figures) == (unsaved.note, unsaved.figures)
    assert "not measured" in stored.note
    assert "tensor cores" in stored.figures[1]["layout"]["yaxis"]["categoryarray"]
    assert tune("merge results.db --db other.db").status == 0
    assert sections_of(Views("other.db"), study.problem)[1]["why"].note == stored.note


@pytest.mark.dsl
@pytest.mark.slow
@pytest.mark.parametrize("family", families_of("sm90"), ids=lambda family: family.name)
def test_the_profilers_command_names_the_main_kernel(compiler, family):
    spec = next(problem.spec for problem in OF_EACH_KIND if not family.lacks(problem.spec))
    artifact = compiler.fetch(Variant("sm90", spec, family.default(spec)))
    result = Result(STUDY, artifact.variant.config, "ok", "measured", artifact.resources)
    pattern = shlex.split(commands.for_variant(result, Path("results.db"))[-1].line)[4].removeprefix("regex:")
    kernels = re.findall(r"\.entry (\w+)", (artifact.folder / "kernel.ptx").read_text())
    assert sum(bool(re.search(pattern, kernel)) for kernel in kernels) == 1, kernels
