"""Problems for a service: logs of requests, tensor-parallel ranks, default batches and the serving suite."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fmhatune.catalog.suites import SUITES
from fmhatune.cli.problem_flags import Shape
from fmhatune.deploy.table import read_table
from fmhatune.errors import UsageError
from fmhatune.operations import bytes_of, is_memory_bound
from fmhatune.workload.batching import Traffic, _group_means
from fmhatune.workload.request_log import read_requests
from fmhatune_kernels.problem import Problem
from fmhatune_kernels.signature import takes_cache

LENGTHS = [(380, 40), (4100, 12), (395, 210), (1100, 400)]
HEADS = {"hd": "128", "heads": "32", "kv_heads": "8"}
CSV = "TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(f"09:00:00.10,{p},{o}\n" for p, o in LENGTHS)
ENTRIES = [{"timestamp": 0, "input_length": p, "output_length": o, "hash_ids": [0, 1]} for p, o in LENGTHS]
MODEL = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "architectures": ["XForCausalLM"]}


def saved(text, name="log.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


def kind_of(problem):
    return "mixed" if problem.decodes else "decode" if problem.seq == 1 else "prefill"


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "".join(json.dumps(entry) + "\n" for entry in ENTRIES),
        json.dumps(ENTRIES, indent=2),
        CSV.replace("\n", "\r\n").encode("utf-16"),
        "\ufeffA day's traffic\n\n" + CSV.replace(",", ";").replace("4100", "4.100") + ";;\n",
        CSV.replace("1100", '"1,100"').replace("380", "380.0").replace("4100", "4.1E+03"),
        CSV.replace("Context", "Prompt ").replace("Generated", "completion_").replace("\n09", "\n\n09"),
        CSV.replace(",40\n", ",40\nTIMESTAMP,ContextTokens,GeneratedTokens\n"),
    ],
    ids=range(8),
)
def test_logs_as_people_save_them_hold_the_same_requests(text):
    notes = []
    assert (read_requests(saved(text), notes.append), notes) == (dict.fromkeys(LENGTHS, 1), [])


def test_failed_requests_are_left_out_with_a_note():
    notes = []
    assert read_requests(saved(CSV + "09:01,0,0\n09:02,77,\nExported today\n"), notes.append).total() == 4
    assert notes == ["log.csv: left out 3 row(s) with no prompt or a missing length, from row 6 on"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CSV + "Total,5975,662\n", "row 6 is a total"),
        (CSV + ",5975,662\n", "row 6 is a total"),
        (CSV.replace("4100", "4,100"), "row 3: a cell has no column"),
        (CSV.replace("4100", "4.000"), "could be 4 or 4000"),
        (CSV.replace("4100", "-5"), "row 3: a length is a whole number"),
        (CSV.replace("4100", "41.5"), "row 3: a length is a whole number"),
        (CSV.replace("Generated", "Other"), "no column has the output's length"),
        (CSV.replace("TIMESTAMP", "input_length"), "could be the prompt's length"),
        ("09:00,5,5\n" + CSV, "row 1 looks like a request"),
        ("380,40\n", "no header row"),
        (CSV.splitlines()[0], "holds no request"),
        (json.dumps(ENTRIES[0]) + '\n{"input_length": 5, "output_le', "not valid JSON.*line 2"),
    ],
    ids=range(12),
)
def test_a_doubtful_log_is_refused(text, cause):
    with pytest.raises(UsageError, match=cause):
        read_requests(saved(text), print)


def test_group_means_are_those_of_the_lengths_listed():
    chance = np.random.default_rng(0)
    for _ in range(20):
        first, counts = chance.integers(1, 50, 6), 3.0 * chance.integers(1, 4, 6)
        last = first + chance.integers(-1, 30, 6)
        runs = [np.arange(a, b + 1).repeat(int(n)) for a, b, n in zip(first, last, counts, strict=True)]
        listed = np.sort(np.concatenate(runs))
        assert _group_means(first, last, counts, 3) == pytest.approx(listed.reshape(3, -1).mean(1))


@pytest.mark.parametrize("batch", [1, 8, 64])
def test_the_steps_do_the_work_of_the_log(batch):
    chance = random.Random(batch)
    log = {(int(chance.lognormvariate(7.5, 1.2)) + 1, chance.randint(1, 600)): 2 for _ in range(500)}
    steps = [(Problem.of(64, **sizes), share) for sizes, share in Traffic(log).steps(batch)]
    decodes = prompt_tokens = keys_decoded = 0
    for problem, share in steps:
        for seq, seq_k in problem.lengths if problem.varlen else [(problem.seq, problem.seq_k)] * problem.batch:
            decodes += share * (seq == 1)
            keys_decoded += share * (seq == 1) * seq_k
            prompt_tokens += share * (seq > 1) * seq
    logged = sum(output - 1 for _, output in log)
    assert sum(share for _, share in steps) == pytest.approx(1)
    assert prompt_tokens / decodes == pytest.approx(sum(prompt for prompt, _ in log) / logged, rel=0.13)
    assert keys_decoded / decodes == pytest.approx(sum((o - 1) * (p + o / 2) for p, o in log) / logged, rel=0.13)


def test_a_model_and_a_log_give_a_few_cached_problems():
    model, log = saved(json.dumps(MODEL), "config.json"), saved(CSV)
    mix = Shape({"kv_dtype": "e4m3"}, model=model, requests=log, tp="2").mix
    assert mix == Shape(HEADS | {"heads": "16", "kv_heads": "4", "kv_dtype": "fp8"}, requests=log).mix
    assert 6 <= len(mix) <= 9
    assert {(p.causal, p.page_size, p.kv_dtype) for p in mix} == {(True, 16, "fp8")}
    assert {(kind_of(p), p.batch) for p in mix} == {("decode", 64), ("prefill", 1), ("mixed", 64)}
    chosen = Shape(HEADS | {"batch": "8", "page_size": "64"}, requests=log).problems()
    assert {(p.batch, p.page_size) for p in chosen} == {(8, 64), (1, 64)}


def test_logs_with_no_decode_or_very_long_prompts():
    assert set(map(kind_of, Shape(HEADS, requests=saved("isl,osl\n900,1\n70,0\n")).mix)) == {"prefill"}
    problems = Shape(HEADS, requests=saved("isl,osl\n100000,500\n")).problems()
    assert max(map(bytes_of, problems)) < 3 * 2**30
    assert any(1 < problem.seq < problem.seq_k and not problem.decodes for problem in problems)


@pytest.mark.parametrize(("ranks", "heads"), [("1", (32, 8)), ("4", (8, 2)), ("16", (2, 1))])
def test_a_rank_has_its_share_of_the_heads(ranks, heads):
    problem = Shape({"seq": "1k"}, model=saved(json.dumps(MODEL), "config.json"), tp=ranks).problem()
    assert (problem.heads, problem.kv_heads) == heads


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hd 64 --seq 1k --heads 32 --tp 3", "does not divide the 32 heads"),
        ("--hd 64 --seq 1k --heads 24 --kv-heads 4 --tp 6", "the 4 KV heads"),
        ("--hd 64 --seq 1k --tp 2", "--model or --heads"),
        ("--hd 64 --seq 1k --heads 8 --tp 0", "one number of ranks"),
        ("--requests log.csv", "needs --model"),
        ("--requests log.csv --hd 64 --seq 1k", "leave out --seq"),
        ("--requests log.csv --hd 64 --no-causal", "leave out --no-causal"),
        ("--requests log.csv --suite grid", "cannot go with"),
    ],
)
def test_flags_that_do_not_fit_get_one_line(tune, flags, cause):
    saved(CSV)
    done = tune(f"space {flags}")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert cause in done.err


def test_a_workload_takes_the_columns_of_a_cache():
    rows = "seq,seq_k,batch,page_size,kv_dtype,decodes\n1,8k,8,16,torch.float8_e4m3fn,\n1,4k,8,,E4M3,\n512,4k,,1,auto,7"
    found = [(p.batch, p.page_size, p.kv_dtype, p.decodes) for p in Shape(HEADS, workload=saved(rows)).mix]
    assert found == [(8, 16, "fp8", None), (8, None, "fp8", None), (8, 1, None, 7)]


def test_only_a_default_batch_that_no_card_could_hold_is_made_smaller():
    assert Problem.of(128, 1, 8192).batch == 32
    assert Problem.of(128, 1, 8192, heads=32, kv_heads=8, window=(127, 0)).batch == 64
    assert Problem.of(128, 1, 2**20).batch == 1
    assert [Problem.of(128, seq, seq_k).batch for seq, seq_k in ((32, 8192), (1, 128), (4096, None))] == [512, 16384, 4]
    assert Problem.of(128, 1, 8192, batch=16384).batch == 16384


def test_serving_is_bound_by_memory_and_the_grid_is_not():
    assert [problem.seq for problem in SUITES["serving"] if not is_memory_bound(problem)] == [128, 4096]
    assert not any(map(is_memory_bound, SUITES["grid"] + SUITES["llama"]))


def test_a_log_and_an_export_are_the_whole_job(script, tune, tmp_path):
    script({})
    (tmp_path / "log.csv").write_text("input_length,output_length\n380,40\n4100,12\n395,210\n20000,5\n")
    tuned = tune("fmha --hd 128 --heads 32 --kv-heads 8 --requests log.csv --trials 2 --json").json
    assert tune("export --with-kernels --out table.json").status == 0
    table = read_table(tmp_path / "table.json")
    problems = [Problem(**each["problem"]) for each in tuned]
    assert {bool(problem.decodes) for problem in problems} == {False, True}
    for problem in problems:
        choice = table.choose(replace(problem, seq_k=problem.seq_k + 1), alike_only=True)
        assert choice.library.is_file()
        assert takes_cache(choice.signature)
