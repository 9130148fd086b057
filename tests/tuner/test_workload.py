import json
import random
from pathlib import Path

import numpy as np
import pandas
import pytest

from fmhatune.errors import UsageError
from fmhatune.workload.mix import mix_of
from fmhatune_kernels.problem import Problem

LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "torch_dtype": "bfloat16"}
CLEAN = {Problem.of(64, 4096, causal=True, window=(127, 0)): 2.5, Problem.of(128, 1024): 1.0}


def model(config, **flags):
    Path("config.json").write_text(json.dumps(config))
    return mix_of({"seq": [8192], **flags}, model=Path("config.json"))


def workload(data, note=pytest.fail, **flags):
    Path("mix").write_bytes(data.encode() if isinstance(data, str) else data)
    return mix_of(flags, workload=Path("mix"), note=note)


def llama(**parts):
    return Problem.of(**{"hd": 128, "seq": 8192, "heads": 32, "kv_heads": 8, "causal": True, **parts})


def test_flags_go_before_the_model_and_cells_before_flags():
    assert model(LLAMA, heads=[8], kv_heads=[2]) == {llama(heads=8, kv_heads=2): 1}
    assert workload("seq,hd\n1k,\n2k,128\n1k,64", hd=[64]) == {Problem.of(64, 1024): 2, Problem.of(128, 2048): 1}


def test_rows_may_supply_what_a_model_cannot():
    Path("config.json").write_text(json.dumps({**LLAMA, "torch_dtype": "float8_e4m3fn"}))
    Path("mix.csv").write_text("seq,dtype\n8k,fp16")
    assert mix_of({}, Path("config.json"), Path("mix.csv")) == {llama(dtype="fp16"): 1}


@pytest.mark.parametrize(
    "data",
    [
        'hd,seq,causal,window,weight\n64,4096,true,"127,0",2.5\n128,1024,false,,1\n',
        "\ufeffTop seq,\r\n;;\r\nHD; Seq ;CAUSAL;Window;Weight;\r\n64;4K;TRUE;127,0;2,5;\r\n;;;\r\n\r\n128;1k;FALSE",
        "hd\tseq\tcausal\twindow\tweight\r64\t4096.0\tyes\t(127, -1)\t2.5\r128\t1024\t0\t\t".encode("utf-16"),
        b'Caf\xe9\nsep=;\n"--hd";"seq";"causal";"window";"weight"\n64;4k;1;127 0;2.5\n128;1k;;;\n',
        '[{"hd": 64, "Seq": "4k", "causal": true, "window": [127, 0], "weight": 2.5},'
        ' {"hd": 128, "seq": 1024, "note": "short"}]',
        '{"hd":64,"seq":4096,"causal":true,"window":[127,0],"weight":2.5}\r\n\r\n{"hd":128,"seq":1024,"window":NaN}\n',
        "# Shapes, as logged\nTeam,hd,seq,causal,window,weight,type\nads,64,4k,y,127 0,2.5,chat\n# and a short one\n"
        "\ufeffTeam,hd,seq,causal,window,weight,type\nsearch,128,1k,,,,rag\n",
    ],
)
def test_files_as_people_save_them(data):
    assert workload(data) == CLEAN


@pytest.mark.parametrize(
    "save",
    [
        lambda frame: frame.to_csv(),
        lambda frame: frame.to_csv(index=False, na_rep="NaN"),
        lambda frame: frame.reset_index().to_csv(sep="\t"),
        lambda frame: frame.rename_axis("Unnamed: 0").reset_index().to_csv(),
        lambda frame: frame.astype({"causal": float}).set_index("service").to_csv(),
        lambda frame: frame.to_json(orient="records", lines=True),
        lambda frame: frame.to_json(orient="records"),
    ],
)
def test_what_pandas_writes(save):
    first = {"service": "chat", "hd": 64, "seq": 4096, "batch": 4, "causal": True, "window": (np.int64(127), 0)}
    frame = pandas.DataFrame([first, {"service": "docs", "hd": 128, "seq": 1024}]).assign(weight=[2.5, 1])
    assert workload(save(frame)) == CLEAN


def test_json_lines():
    data = '{"hd":64,"seq":512,"weight":2}\n{"hd":128,"seq":8192,"weight":1}\n'
    assert workload(data) == {Problem.of(64, 512): 2, Problem.of(128, 8192): 1}


@pytest.mark.parametrize(
    ("data", "lengths", "said"),
    [
        ("name,seq,weight\n#1 chat,512,70\nDocs,8k,30\n", [512, 8192], "row 2 starts with #, and is read"),
        ("name,seq\n# old,256\nchat,512\n", [512], "row 2 starts with #, and is left out"),
        ("seq,weight\n512,1\n#256,1\n", [512], "row 3 starts with #, and is left out"),
        ("name,seq\nchat,512\nFrom the logs of March\n", [512], "row 3 holds only text, and is left out"),
        ("name,seq\nchat,512\n,\nFrom the logs of March,\n", [512], "row 4 holds only text, and is left out"),
        ("name,seq\nusual,\nchat,512\n", [64, 512], "row 2 holds only text, and is read"),
        ("seq\n1k\n2k\n3k\n", [1024, 2048, 3072], "row 4 is read as a problem"),
    ],
)
def test_a_doubtful_row_is_named(data, lengths, said):
    notes = []
    assert [problem.seq for problem in workload(data, notes.append, hd=[64], seq=[64])] == lengths
    assert [said in note for note in notes] == [True]


def test_names_that_only_sound_like_totals():
    data = "name,seq,weight,note\nsum,512,1,4k in total\ntotal recall,1k,1,\naverage,2k,1,total\n"
    assert len(workload(data, hd=[64])) == 3


def test_notes_go_to_standard_error(tune):
    Path("mix.csv").write_text("name,seq\n#1 chat,512\n")
    done = tune("space --hd 64 --workload mix.csv --arch sm90 --config {} --json")
    assert (done.json["problem"]["seq"], done.err.startswith("note: mix.csv, row 2")) == (512, True)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "no header"),
        ("hd,seq\n", "no problem"),
        ("title\nhd,seq,casual\n64,1k,1", "row 2: unknown column 'casual'"),
        ("hd,seq,batch_size\n64,1k,8", "unknown column 'batch_size'"),
        ("hd,seq,kvheads\n64,1k,all\n64,2k,all\n64,4k,8", "call it kv_heads"),
        ("hd,seq,precision\n64,1k,fp16", "unknown column 'precision'"),
        ("hd,seq,share\n64,1k,70%", "unknown column 'share'"),
        ('{"hd": 64, "seq": 1}\n{"hd": 64, "seq_len": 512}', "row 2: unknown column 'seq_len'"),
        ('{"hd": 64, "seq": 1}\n{"hd": 64, "se', "line 2"),
        ('{"hd": 128, "problems": [{"seq": 1}]}', 'hd beside "problems"'),
        ("name,seq,batch,weight\nchat,512,32,70\ndocs,8192,2,30\nTotal,8704,34,100\n", "row 4 is a total"),
        (",seq\n0,512\nGrand total:,512\n1,1k", "row 3 is a total"),
        ("name,seq,weight\na,512,70\nb,8192,30\nGesamt,8704,100", "row 4 sums up"),
        ("seq,weight\n512,0.1\n8192,0.2\n,0.3", "row 4 sums up"),
        ("name,seq\na,512\nb,1025\nAverage,769", "row 4 sums up"),
        ("64,1k\nhd,seq\n64,2k", "row 1 looks like a problem"),
        ("hd,seq\n64,1k\n\nhd,seq,weight\n64,2k,1", "row 2 looks like a problem"),
        ("hd,seq\n#N/A,1k", "row 2: hd takes"),
        ("hd,seq,batch\n64,4,096", "row 2: 4,096 is two cells"),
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
