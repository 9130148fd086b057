"""Python functions as peers and as families."""

import itertools
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fmhatune import Launcher
from fmhatune.build.provider import open_provider
from fmhatune.check.gate import Gate, PreparedCase
from fmhatune.devices.gpu import Gpu
from fmhatune.host import machine
from fmhatune.launch.function import FunctionKernel
from fmhatune.operations.forward.cases import hard_cases
from fmhatune.operations.forward.reference import reference
from fmhatune.operations.operation import Case
from fmhatune.peers import fa3
from fmhatune.peers.kernels import peer_for
from fmhatune.records import Variant
from fmhatune.store import browse
from fmhatune.store.results import Store
from fmhatune_kernels.family import Knob
from fmhatune_kernels.problem import Problem
from support import functions
from support.standins import CARD

CPU = torch.device("cpu")
FILE = functions.__file__
FLAGS = "--hd 16 --seq 64 --batch 1 --heads 2 --causal"
SMALL = Problem(16, seq=64, seq_k=64, batch=1, heads=2, kv_heads=2, causal=True)


@pytest.fixture
def cpu_card(monkeypatch, tmp_path):
    monkeypatch.setenv("FMHATUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(machine, "cards", lambda: (CARD,))
    monkeypatch.setattr("fmhatune.build.compiler.Compiler.fetch_fa4", lambda *_: None)
    monkeypatch.setattr(Gpu, "worker_class", "support.cpu_worker:CpuWorker")


def test_a_launcher_is_tuned_beside_functions_that_misbehave(tune, cpu_card):
    names = ("spoils_q_and_gives_up", "plain", "unmasked", "heads_first", "hangs", "dies")
    peers = [word for name in names for word in ("--peer", f"{FILE}:{name}")]
    found = tune(f"fmha {FLAGS} --timeout 3s --json --family", FILE, *peers, "--peer", FILE).json
    trials = {tuple(trial["config"].values()): (trial["status"], trial["detail"]) for trial in found["trials"]}
    assert trials[32, "none"] == trials[64, "none"] == ("ok", None)
    assert trials[32, "raises"] == ("crashed", "RuntimeError: out of resources")
    assert trials[32, "ragged"][0] == "wrong"  # The problem's 64 rows hide it, and a hard case does not.
    assert (len(trials), found["best"]["config"]["chunk"], found["best"]["family"]) == (4, 64, "functions")

    peers = {peer["name"].removeprefix("functions.py"): peer for peer in found["peers"] if ".py" in peer["name"]}
    assert {name: (peer["status"], peer["speedup"]) for name, peer in peers.items()} == {
        ":spoils_q_and_gives_up": ("unavailable", None),
        ":plain": ("ok", 1.5),
        ":unmasked": ("wrong", None),
        ":heads_first": ("wrong", None),
        ":hangs": ("timeout", None),
        ":dies": ("crashed", None),
        "": ("ok", 1.0),
    }
    assert peers[":unmasked"]["detail"].endswith("it takes no keyword causal")
    assert "returned (1, 2, 64, 16)" in peers[":heads_first"]["detail"]
    assert peers[""]["detail"] == 'its best stored config, {"chunk":64,"fault":"none"}'
    (stored,) = browse.peers(Store("results.db")).values()
    assert sorted(peer.name for peer in stored) == sorted(peer["name"] for peer in found["peers"])
    assert tune(f"best {FLAGS} --json --family", FILE).json["stale"] is None


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("bench --peer mine.py", "sets no FAMILY: name a function"),
        ("bench --peer mine.py:attend --peer other/mine.py:attend", "two peers would be stored as mine.py:attend"),
        ("bench --peer mine.py:atend", "has no function atend"),
        ("bench --peer mine.py:", "takes FILE.py:NAME"),
        ("bench --peer cudnn", "takes FILE.py:NAME"),
        ("fmha --peer absent.py:attend", "cannot read absent.py"),
        ("fmha --peer broken.py:attend", "as Python"),
        ("fmha --peer mine.py:attend --ray auto", "--ray cannot go with --peer"),
        ("fmha --family FILE --kv-heads 1 --lse", "lacks kv_heads and lse"),
        ("bench --family FILE --window 9,0", "lacks window"),
        ("check --family FILE --seq-k 65", "lacks seq_k"),
        ("fmha --family FILE --backward", "forward pass"),
        ("check --family FILE --emulate", "cannot be emulated"),
        ("check --family FILE --dump here", "no launch folder"),
        ("build --family FILE --out bundle", "no compiled kernel"),
        ("explain --family FILE", "no compiled kernel"),
        ("space --family slip.py", "features has 'gqa'"),
        ("space --family no_default.py", "default must give n"),
    ],
)
def test_slips_are_refused_before_any_work(tune, script, line, reason):
    Path("other").mkdir()
    for name in ("mine.py", "other/mine.py"):
        Path(name).write_text("def attend(q, k, v): ...")
    Path("broken.py").write_text("def attend(")
    start = "from support.functions import *\nFAMILY = Launcher(plain, [Knob('n', (1, 2), '')], "
    Path("slip.py").write_text(start + "{'n': 1}, features={'gqa'})")
    Path("no_default.py").write_text(start + "{'n': 3}, features={'causal'})")
    done = tune(f"{line.replace('FILE', FILE)} {FLAGS}")
    assert (done.status, len(done.err.splitlines())) == (2, 1)
    assert reason in done.err
    assert not Path("results.db").exists()


@pytest.mark.slow
def test_with_no_gpu_a_peer_is_refused(tune, no_gpu):
    done = tune(f"fmha {FLAGS} --peer", f"{FILE}:plain")
    assert (done.status, "--peer needs an sm100 GPU" in done.err) == (2, True)


def by_definition(q, k, v, causal=False, scale=None, window=None, softcap=None, sinks=None, return_lse=False, **packed):
    if "cu_seqlens_q" in packed:
        starts = [packed[f"cu_seqlens_{side}"].tolist() for side in "qkk"]
        for side, each in zip("qk", starts, strict=False):
            assert packed[f"max_seqlen_{side}"] == max(end - start for start, end in itertools.pairwise(each))
        parts = (rows[None].tensor_split(each[1:-1], 1) for rows, each in zip((q, k, v), starts, strict=True))
        answers = [
            by_definition(*each, causal, scale, window, softcap, sinks, True) for each in zip(*parts, strict=True)
        ]
        o, lse = (torch.cat(each, axis)[0] for each, axis in zip(zip(*answers, strict=True), (1, 2), strict=True))
    else:
        answer = reference(q, k, v, causal, scale, torch.float64, window=window, softcap=softcap, sinks=sinks)
        o, lse = answer.o.to(q.dtype), answer.lse.float()
    return (o, lse) if return_lse else o


def calls_by_the_gate(problem, **traits):
    """What a launcher with these traits is asked for, when it passes."""
    launcher, calls = Launcher(by_definition, [Knob("n", (1,), "")], {"n": 1}, **traits), []

    def noted(q, k, v, scale, **options):
        options["scale"] = scale
        sizes = {"seq": q.shape[-3], "seq_k": k.shape[-3], "heads": q.shape[-2], "group": q.shape[-2] // k.shape[-2]}
        calls.append({"contiguous": q.is_contiguous(), "return_lse": False, **sizes, **options})
        return by_definition(q, k, v, **options)

    gate = Gate([Case("the problem", problem), *hard_cases(problem.spec)], CPU)
    verdict = gate.judge_fitted(partial(FunctionKernel, noted), partial(launcher.fitted, problem=problem))
    assert (verdict.status, verdict.detail) == ("ok", None)
    assert not launcher.lacks(problem)
    return calls


def values(calls, name):
    return {call.get(name) for call in calls}


def test_the_gate_asks_only_for_a_launchers_features():
    few = calls_by_the_gate(SMALL, features={"causal"})
    assert all(call["seq"] == call["seq_k"] for call in few)
    assert [values(few, name) for name in ("group", "contiguous", "return_lse", "scale")] == [
        {1},
        {True},
        {False},
        {0.25},
    ]
    assert len(values(few, "seq")) > 3
    many = calls_by_the_gate(SMALL, features={"causal", "kv_heads", "seq_k", "strides", "lse", "scale"})
    assert any(call["seq"] > call["seq_k"] for call in many)
    assert all(len(values(many, name)) > 1 for name in ("group", "contiguous", "return_lse", "scale"))


def test_what_is_compiled_in_keeps_the_problems_value():
    problem = replace(SMALL, heads=3, kv_heads=1, lse=True, window=(20, 0), softcap=7.0)
    features = {"causal", "kv_heads", "lse", "window", "softcap"}
    calls = calls_by_the_gate(problem, features=features, compiled_in={"kv_heads", "lse", "seq", "window"})
    held = [values(calls, name) for name in ("heads", "group", "return_lse", "seq", "seq_k", "window")]
    assert held == [{3}, {3}, {True}, {64}, {64}, {(20, 0)}]
    assert len(values(calls, "softcap")) > 1


def test_a_packed_batch_comes_with_its_starts_and_no_batch():
    problem = replace(SMALL, batch=3, varlen=True, sinks=True, lse=True)
    calls = calls_by_the_gate(problem, features={"causal", "varlen", "sinks", "lse"})
    assert all(torch.equal(call["cu_seqlens_q"], call["cu_seqlens_k"]) for call in calls)


def test_a_function_gets_no_keyword_that_would_surprise_it():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, causal=False, softcap=0.0):
            assert softcap == 0.0
            return functions.plain(q, k, v, causal)

    def passing_on(*operands, **options):
        return Layer()(*operands, **options)

    case = Case("the problem", SMALL)
    assert [PreparedCase(case, CPU).run(FunctionKernel(each, case)).status for each in (Layer(), passing_on)] == [
        "ok"
    ] * 2


def test_only_a_peer_is_spared_the_lse():
    case = Case("the problem", replace(SMALL, lse=True))
    assert PreparedCase(case, CPU).run(FunctionKernel(functions.plain, case)).status == "ok"
    variant = FunctionKernel(functions.launch, case, functions.FAMILY.default)
    assert "it returned NoneType for LSE" in PreparedCase(case, CPU).run(variant).detail


def fa3_func(q, k, v, softmax_scale, causal, window_size, num_splits, return_attn_probs, softcap=0.0, **packed):
    """What FlashAttention-3 documents of its functions for dense and packed batches."""
    return by_definition(q, k, v, causal, softmax_scale, window_size, softcap, None, return_attn_probs, **packed)


def fa3_with_kvcache(q, k, v, cache_seqlens, page_table, softmax_scale, causal, window_size, return_softmax_lse):
    length = int(cache_seqlens[0])
    k, v = (pool[page_table[0]].flatten(0, 1)[None, :length] for pool in (k, v))
    return by_definition(q, k, v, causal, softmax_scale, window_size, return_lse=return_softmax_lse)


@pytest.mark.parametrize(
    "features",
    [{"window": (9, 0), "softcap": 3.0}, {"batch": 3, "varlen": True, "lse": True}, {"page_size": 16}],
    ids=str,
)
def test_flash_attention_3_gets_its_own_keywords(monkeypatch, features):
    functions = {"flash_attn_func": fa3_func, "flash_attn_varlen_func": fa3_func}
    monkeypatch.setitem(sys.modules, fa3.MODULE, SimpleNamespace(**functions, flash_attn_with_kvcache=fa3_with_kvcache))
    problem = replace(SMALL, **features)
    verdict = PreparedCase(Case("the problem", problem, zeroed=True), CPU).run(peer_for("fa3", None, problem))
    assert (verdict.status, verdict.detail) == ("ok", None)


@pytest.mark.parametrize(("second_error", "as_a_peer"), [(1e-3, "ok"), (0.1, "wrong")])
def test_a_peer_must_be_right_twice_but_its_bits_may_differ(second_error, as_a_peer):
    case, errors = Case("the problem", SMALL), itertools.cycle([0, second_error])
    kernel = FunctionKernel(lambda q, k, v: functions.plain(q, k, v.float() * (1 + next(errors)), causal=True), case)
    assert PreparedCase(case, CPU).run(kernel).detail.endswith("two runs on the same inputs differ")
    assert PreparedCase(case, CPU).run(kernel, peer=True).status == as_a_peer


@pytest.mark.slow
@pytest.mark.dsl
def test_a_launchers_precompile_fills_its_cache_and_not_the_users_folder(tmp_path, monkeypatch):
    pytest.importorskip("flash_attn.cute")
    monkeypatch.setenv("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", str(tmp_path / "theirs"))
    example, problem = Path(__file__).parents[2] / "examples" / "fa4_options.py", Problem.of(64, 512)
    with closing(open_provider(family=example, launchers=True, jobs=1)) as provider:
        provider.fetch_for(Variant("sm90", problem.spec, provider.space("sm90", problem.spec, {}).default), problem)
    assert any(path.is_file() for path in (tmp_path / "theirs").rglob("*"))
    assert [path.name for path in tmp_path.iterdir()] == ["theirs"]
