"""A table's rule for untuned shapes, held to timings that an H100 recorded."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from fmhatune.catalog.families import family_of
from fmhatune.catalog.suites import SUITES
from fmhatune.deploy.table import read_table
from fmhatune.records import config_key
from fmhatune.runtime import sources
from fmhatune.runtime.sources import Shipped
from fmhatune.store.results import Store, about
from fmhatune_kernels.problem import Problem

SHIPPED = Path(__file__).parents[2] / "results.db"
BETWEEN_OTHERS = [*SUITES["llama"][:2], *(problem for problem in SUITES["grid"] if problem.seq == 4096)]


def table_without(tune, problem, source_hash=None):
    """The table of the problem's spec, made from every shipped result but the problem's own."""
    shutil.copy(SHIPPED, "results.db")
    with closing(sqlite3.connect("results.db")) as db, db:
        held_out = "seq = :seq AND batch = :batch AND kv_heads = :kv_heads"
        others = f"SELECT id FROM runs WHERE hd != :hd OR causal != :causal OR ({held_out})"
        db.execute(f"DELETE FROM results WHERE run_id IN ({others})", problem.to_json())
        db.execute("UPDATE runs SET source_hash = coalesce(?, source_hash)", [source_hash])
    assert tune("export --gpu H100 --out table.json").status == 0
    return read_table(Path("table.json"))


@pytest.mark.parametrize("problem", BETWEEN_OTHERS, ids=str)
def test_a_shape_that_was_held_out_gets_a_config_within_three_percent_of_its_best(tune, no_gpu, problem):
    results = Store(SHIPPED).results({**about([problem]), "gpu": ["NVIDIA H100 80GB HBM3"]})
    recorded = {config_key(each.config): each.score_us for each in results}
    table = table_without(tune, problem)
    assert problem not in table.by_spec[problem.spec].winners
    assert recorded[config_key(table.choose(problem).config)] <= 1.03 * min(recorded.values())


def test_the_choice_follows_the_length_and_the_number_of_sms(tune, no_gpu):
    llama = SUITES["llama"][0]
    table, problems = table_without(tune, llama), [replace(llama, seq=n, seq_k=n) for n in range(600, 9000, 173)]
    on_132, on_114 = ([config_key(table.choose(each, sms).config) for each in problems] for sms in (132, 114))
    assert len(set(on_132)) > 1
    assert on_132 != on_114


def test_kernels_of_another_source_are_chosen_by_their_measurements_alone(tune, no_gpu):
    llama = SUITES["llama"][0]
    table = table_without(tune, llama, source_hash="older")
    between_two_tuned = [replace(llama, seq=n, seq_k=n) for n in range(9000, 32000, 997)]
    assert len({config_key(table.choose(each).config) for each in between_two_tuned}) == 1


def test_shipped_configs_that_are_stale_are_used_while_they_are_legal(monkeypatch):
    problem, family = Problem.of(128, 1024), family_of("sm90")
    measured = Shipped().config("sm90", None, problem)
    assert measured not in ({}, family.default(problem.spec))
    monkeypatch.setitem(vars(family), "source_hash", "edited")
    monkeypatch.setattr(sources, "_shipped_tables", sources._shipped_tables.__wrapped__)
    assert Shipped().config("sm90", None, problem) == measured
    fewer = [replace(knob, values=tuple(v for v in knob.values if v != measured[knob.name])) for knob in family.knobs]
    monkeypatch.setitem(vars(family), "knobs", (fewer[0], *family.knobs[1:]))
    assert Shipped().config("sm90", None, problem)["tile_m"] != measured["tile_m"]
