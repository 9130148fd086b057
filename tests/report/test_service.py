import sqlite3
from dataclasses import replace
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from fmhatune import errors
from fmhatune.report.service import make_app
from support.stored import STUDY, add


@pytest.fixture
def client(no_gpu):
    return TestClient(make_app(Path("results.db")), base_url="http://127.0.0.1:8000")


def test_it_answers_as_the_commands_do_and_sees_new_results(client, tune):
    assert client.get("/api/best?hd=64&seq=4k").status_code == 404
    assert not Path("results.db").exists()
    for us in (100.0, 90.0):
        add(time_us=us, config={"tile_n": int(us)})
        assert client.get("/api/best?hd=64&seq=4k").json() == tune("best --hd 64 --seq 4k --json").json
    assert client.get("/api/export").json() == tune("export --json").json
    routes = client.get("/openapi.json").json()["paths"].keys()
    assert routes == {"/api/best", "/api/export", "/api/knobs", "/api/results"}


def test_knobs_and_results_give_the_speeds_that_the_page_does(h200, client):
    worths = client.get("/api/knobs?hd=64&seq=4k").json()
    assert [each["effect"] for each in worths] == sorted((each["effect"] for each in worths), reverse=True)
    found = {each["knob"]: (round(each["effect"], 3), each["pairs"]) for each in worths}
    assert (found["p_path"], found["ctas"]) == ((0.119, 2), (0.006, 9))
    (tenth,) = [
        r
        for r in client.get("/api/results?hd=128&seq=4k&causal=false").json()["results"]
        if r.get("raw_tflops", 0) > 775
    ]
    assert round(tenth["tflops"], 1) == 729.7


def test_lists_come_in_pages(client):
    for us in range(1, 6):
        add(replace(STUDY, label="x' OR 1=1 --" if us == 5 else None), time_us=float(us))
    page = client.get("/api/results?offset=1&limit=2&hd=64&gpu=h100").json()
    assert (page["total"], [result["time_us"] for result in page["results"]]) == (5, [2, 3])
    assert client.get("/api/results", params={"label": "x' OR 1=1 --"}).json()["total"] == 1


@pytest.mark.parametrize(
    ("route", "status", "cause"),
    [
        ("/api/best?hd=7&seq=1", 422, "hd 7"),
        ("/api/best?hd=64", 422, "seq"),
        ("/api/best?hd=64&seq=1k,2k", 422, "one problem"),
        ("/api/best?hd=64&seq=1&casual=true", 422, "casual"),
        ("/api/best?hd=64&seq=4,096", 422, "thousands separator"),
        ("/api/best?hd=64&seq=16,384", 422, "read as two lengths"),
        ("/api/export?hd=64&seq=16,384", 404, "read as two lengths"),
        ("/api/export?window=3", 422, "window"),
        ("/api/export?softcap=nan", 422, "softcap"),
        ("/api/knobs?hd=64", 422, "seq"),
        ("/api/knobs?hd=64&seq=1k", 404, "no result"),
        ("/api/results?limit=100000", 422, "limit"),
        ("/view/problem/none", 404, "no such view"),
    ],
)
def test_bad_parameters_are_named(client, route, status, cause):
    response = client.get(route)
    assert (response.status_code, cause in response.json()["detail"]) == (status, True)


def test_a_list_that_looks_like_one_number_is_noted_in_a_header(client):
    assert "read as two lengths" in client.get("/api/results?seq=16,384").headers["Fmhatune-Note"]
    assert "Fmhatune-Note" not in client.get("/api/results?seq=1k,4k").headers


def test_it_only_reads_and_only_for_its_own_names(client):
    assert client.post("/api/best").status_code == 405
    hosts = {"localhost:1": 200, "[::1]:8": 200, "example.test": 400, "127.0.0.1.example.test": 400, "[": 400, "": 400}
    assert {host: client.get("/api/results", headers={"host": host}).status_code for host in hosts} == hosts


def test_browsing_goes_on_while_a_search_writes(client):
    add()
    writer = sqlite3.connect("results.db", isolation_level=None)
    writer.execute("BEGIN IMMEDIATE")
    writer.execute("UPDATE results SET time_us = 1")
    card = client.get("/view/cards").json()["cards"][0]
    assert client.get(f"/view/problem/{card['problems'][0][0]}").status_code == 200
    assert client.get("/api/best?hd=64&seq=4k").json()["time_us"] == 100
    writer.execute("COMMIT")
    assert client.get("/api/best?hd=64&seq=4k").json()["time_us"] == 1
    writer.close()


@pytest.mark.parametrize("command", ["report", "serve"])
def test_a_missing_extra_is_named(tune, monkeypatch, command):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    done = tune(command)
    assert (done.status, f"fmhatune[{command}]" in done.err) == (2, True)
