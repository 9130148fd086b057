import json
import random
from pathlib import Path

import pytest

from fmhatune.errors import UsageError
from fmhatune.workload.mix import mix_of
from fmhatune_kernels.problem import Problem

LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "torch_dtype": "bfloat16"}
CLEAN = {Problem.of(64, 4096, causal=True, window=(127, 0)): 2.5, Problem.of(128, 1024): 1.0}


def model(config, **flags):
    Path("config.json").write_text(json.dumps(config))
    return mix_of({"seq": [8192], **flags}, model=Path("config.json"))


def workload(data, **flags):
    Path("mix").write_bytes(data.encode() if isinstance(data, str) else data)
    return mix_of(flags, workload=Path("mix"))


def llama(**parts):
    return Problem.of(**{"hd": 128, "seq": 8192, "heads": 32, "kv_heads": 8, "causal": True, **parts})


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA, {llama(): 1}),
        ({**LLAMA, "head_dim": 96, "dtype": "float16"}, {llama(hd=96, dtype="fp16"): 1}),
        ({**LLAMA, "head_dim": None, "num_key_value_heads": None, "sliding_window": None}, {llama(kv_heads=32): 1}),
        ({**LLAMA, "sliding_window": 4096}, {llama(window=(4095, 0)): 1}),
        ({**LLAMA, "sliding_window": 4096, "use_sliding_window": False}, {llama(): 1}),
        (
            {**LLAMA, "sliding_window": 512, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
            {llama(window=(511, 0)): 0.75, llama(): 0.25},
        ),
        (
            {**LLAMA, "model_type": "gemma2", "sliding_window": 512, "attn_logit_softcapping": 50.0},
            {llama(window=(511, 0), softcap=50): 0.5, llama(softcap=50): 0.5},
        ),
        (
            {
                "torch_dtype": "float16",
                "vision_config": {"num_heads": 4},
                "text_config": {**LLAMA, "torch_dtype": None},
            },
            {llama(dtype="fp16"): 1},
        ),
        ({**LLAMA, "model_type": "roberta"}, {llama(causal=False): 1}),
        ({"n_embd": 4096, "n_head": 32, "multi_query": True}, {llama(kv_heads=1): 1}),
    ],
)
def test_a_models_config(config, expected):
    assert model(config) == expected


def test_flags_go_before_the_model_and_cells_before_flags():
    assert model(LLAMA, heads=[8], kv_heads=[2]) == {llama(heads=8, kv_heads=2): 1}
    assert workload("seq,hd\n1k,\n2k,128\n1k,64", hd=[64]) == {Problem.of(64, 1024): 2, Problem.of(128, 2048): 1}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ([], "no JSON object"),
        ({}, "no num_attention_heads"),
        ({**LLAMA, "hidden_size": "4096"}, "hidden_size must be"),
        ({**LLAMA, "head_dim": 100}, "hd 100"),
        ({**LLAMA, "torch_dtype": "float8_e4m3fn"}, "float8"),
        ({**LLAMA, "kv_lora_rank": 512}, "latent attention"),
    ],
)
def test_a_config_that_cannot_be_served(config, cause):
    with pytest.raises(UsageError, match=cause):
        model(config)


@pytest.mark.parametrize(
    "data",
    [
        'hd,seq,causal,window,weight\n64,4096,true,"127,0",2.5\n128,1024,false,,1\n',
        "\ufeffTop seq,\r\n;;\r\nHD; Seq ;CAUSAL;Window;Weight;\r\n64;4K;TRUE;127,0;2,5;\r\n;;;\r\n\r\n128;1k;FALSE",
        "hd\tseq\tcausal\twindow\tweight\r64\t4096.0\tyes\t(127, -1)\t2.5\r128\t1024\t0\t\t".encode("utf-16"),
        b'Caf\xe9\nsep=;\n"--hd";"seq";"causal";"window";"weight"\n64;4k;1;127 0;2.5\n128;1k;;;\n',
        '[{"hd": 64, "Seq": "4k", "causal": true, "window": [127, 0], "weight": 2.5},'
        ' {"hd": 128, "seq": 1024, "note": "short"}]',
    ],
)
def test_files_as_people_save_them(data):
    assert workload(data) == CLEAN


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "no header"),
        ("hd,seq\n", "no problem"),
        ("title\nhd,seq,casual\n64,1k,1", "row 2: unknown column 'casual'"),
        ("hd,seq,SEQ\n64,1,2", "seq is there twice"),
        ("hd,seq\n64,1k\n\n7,1k", "row 4: hd 7"),
        ("hd,seq\n64,1,024", "row 2: a cell has no column"),
        ("hd;seq\n64;1,024", "row 2: seq takes one size"),
        ("hd;seq\n64;2.000", "row 2: seq takes one size"),
        ("hd,seq\n64,", "row 2: the problem needs --seq"),
        ("hd,seq,causal\n64,1k,maybe", "row 2: causal takes"),
        ("hd,seq,weight\n64,1k,nan", "row 2: weight takes"),
        ("hd,seq,weight\n64,1k,0", "every weight"),
        ('hd,seq\n64,"1k', "row 2"),
        ('[{"hd": 64, "seq": 1}, 3]', "row 2: a problem must be"),
        pytest.param("hd,seq\n" + "64,1k\n" * 10_001, "10,000 rows", id="rows"),
        pytest.param("hd,seq\n" + " " * 10**7, "10 MB", id="bytes"),
    ],
)
def test_a_bad_file_names_the_row_and_the_cause(data, cause):
    with pytest.raises(UsageError, match=cause):
        workload(data)


def test_a_mix_is_tuned_summed_up_and_found_again(tune, script):
    Path("mix.csv").write_text('hd,seq,weight,window,softcap\n64,1k,3,,\n64,4k,1,"100,0",30')
    out = tune("fmha --workload mix.csv --config {} --set tile_n=96,128").out
    assert "cudnn 2 100.0 110.0 1.100 1.100 hd=64" in " ".join(out.partition("Weighted")[2].split())
    best = tune("best --workload mix.csv --json").json
    assert [result["problem"]["window"] for result in best] == [None, [100, 0]]
    assert len(tune("query --window 100,0 --softcap 30 --json").json) == 2


def test_work_is_counted_from_the_pairs_that_a_mask_leaves():
    chance = random.Random(0)
    for _ in range(300):
        seq, seq_k, left, right = (chance.randint(least, 12) for least in (1, 1, -1, -1))
        problem = Problem(8, seq, seq_k, 1, 1, 1, causal=chance.random() < 0.3, window=(left, right))
        offsets = [key - row - seq_k + seq for row in range(seq) for key in range(seq_k)]
        seen = [at for at in offsets if (left < 0 or at >= -left) and (right < 0 or at <= right)]
        assert problem.pairs == sum(at <= 0 or not problem.causal for at in seen)
