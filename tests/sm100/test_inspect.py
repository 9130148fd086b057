"""`tune inspect`, against offsets that are known from the PTX manual's layouts."""

from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fmhatune.inspection import ask
from fmhatune.inspection.layouts import Tile

pytestmark = [pytest.mark.dsl, pytest.mark.usefixtures("no_gpu")]


@pytest.fixture(scope="module")
def layouts():
    return {it.tile.tile_n: it for it in ask.layouts_of([Tile("bf16", 64, n) for n in (48, 64, 96, 128, 160, 256)])}


def test_the_swizzle_acts_on_bytes_and_narrows_with_the_tile(layouts):
    assert [layouts[128].p_smem.byte_offset(*at) for at in ((0, 0), (1, 0), (1, 8), (7, 63))] == [0, 144, 128, 910]
    assert [layouts[n].p_smem.swizzle_bytes for n in (128, 96, 48)] == [128, 64, 32]


def test_p_fills_its_buffer_and_its_stores_meet_no_bank_twice(layouts):
    """Shared memory serves a store of 16 bytes a thread to eight threads at a time."""
    for tile_n, it in layouts.items():
        offsets = [[it.p_smem.byte_offset(m, k) for m in range(128)] for k in range(tile_n)]
        assert sorted(offset for column in offsets for offset in column) == list(range(0, 256 * tile_n, 2))
        for column in offsets[::8]:
            assert all(len({offset // 16 % 8 for offset in column[m : m + 8]}) == 8 for m in range(0, 128, 8))


def test_smem_p_at_one_element(tune):
    answer = tune("inspect smem-p --hd 128 --dtype fp16 --set tile_n=96 --at 2,0 --json").json
    assert (answer["byte_offset"], answer["swizzle_bytes"]) == (144, 64)


@pytest.mark.parametrize(
    ("flags", "columns", "words"),
    [
        ("--hd 128", {"S": 128, "P": 64, "O": 128}, (128, 64)),
        ("--hd 64 --set tile_n=96 --set p_path=smem", {"S": 96, "P": 0, "O": 64}, (96, 48)),
    ],
)
def test_tmem(tune, flags, columns, words):
    answer = tune(f"inspect tmem {flags} --json").json
    assert (answer["columns"], (answer["load_per_thread"], answer["store_per_thread"])) == (columns, words)
    mapped = {column for it in answer["map"] for column in range(it["start"], it["start"] + it["columns"])}
    assert mapped == set(range(512))


def test_p_lies_alike_at_every_width(tune):
    answer = tune("inspect p-map --at 70,35 --json").json
    places = {"s": {"lane": 70, "column": 35}, "p": {"lane": 70, "column": 17, "half": 1}}
    assert {name: answer[name] for name in places} == places
    assert answer["widths"] == [{"width": width, "cells": [{"m": 70, "k": 35, **places}]} for width in (16, 64, 128)]


@pytest.mark.parametrize(("view", "word"), [("smem-p", "144"), ("tmem", "S1"), ("p-map", "128")])
def test_table_and_picture(tune, view, word):
    done = tune(f"inspect {view} --out picture.svg")
    assert done.status == 0
    assert word in done.out.split()
    assert word in " ".join(ElementTree.parse(Path("picture.svg")).getroot().itertext())


@pytest.mark.parametrize("line", ["smem-p --set tile_n=96", "p-map --hd 16 --dtype fp16 --set tile_n=64"])
def test_a_kernel_confirms_the_table(tune, line):
    done = tune(f"inspect {line} --verify --json")
    assert (done.status, done.json["verified"], done.json["evidence"]) == (0, True, "emulated")


def test_a_table_without_the_swizzle_is_not_confirmed(tune, monkeypatch, layouts):
    wrong = replace(layouts[64], p_smem=replace(layouts[64].p_smem, bits=0))
    monkeypatch.setattr(ask, "layouts_of", lambda tiles: [wrong])
    done = tune("inspect smem-p --set tile_n=64 --verify")
    assert done.status == 1
    assert "Not verified in the emulator: width 64: P, read at the table's places" in done.out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("smem-p --at 128,0", "outside the tile"),
        ("smem-p --at 3", "two whole numbers"),
        ("smem-p --set p_path=tmem", "shows p_path=smem"),
        ("smem-p --out p.png", "must end in .svg"),
        ("tmem --hd 70", "hd 70 is not supported"),
        ("tmem --set tile_n=64,128", "several values"),
        ("tmem --hd 256 --set tile_m=256", "tensor memory"),
        ("p-map --hd 7", "multiple of 16"),
        ("p-map --dtype fp8", "dtype 'fp8'"),
        ("p-map --set colour=red", "unknown knob"),
    ],
)
def test_bad_input_gets_one_line(tune, line, cause):
    done = tune(f"inspect {line}")
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err
