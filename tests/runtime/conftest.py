import fcntl
import os
from types import SimpleNamespace

import pytest

import fmhatune
from fmhatune.cli.main import run
from fmhatune.runtime.backend import running_on
from support.plain_backend import PlainBackend


@pytest.fixture
def emulated_card():
    with fmhatune.emulating("sm90"):
        yield


@pytest.fixture
def plain_kernels():
    with running_on(PlainBackend()):
        yield


def tune_and_export(folder, bundle_flags, workload):
    """The whole way, on a real card: from a model's config to a table with its kernels."""
    (folder / "config.json").write_text('{"num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 512}')
    common = [*map(str, bundle_flags), "--db", str(folder / "results.db")]
    tuning = ["fmha", "--model", str(folder / "config.json"), "--trials", "2", "--timing", "rested", *common]
    (folder / "mix.csv").write_text(workload)
    assert run([*tuning, "--workload", str(folder / "mix.csv")]) == 0
    assert run(["export", "--with-kernels", "--out", str(folder / "table.json"), *common]) == 0


@pytest.fixture(scope="session")
def deployed(tmp_path_factory, bundle_flags):
    """Gives a workload's table. pytest-xdist's workers share it, since their tuners would queue for the card."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def table_of(name, workload):
        folder = shared / name
        folder.mkdir(exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "table.json").exists():
                tune_and_export(folder, bundle_flags, workload)
        return folder / "table.json"

    return table_of


@pytest.fixture(scope="session")
def gpu_table(deployed):
    return deployed("forward-table", "seq,varlen\n1k,false\n4k,false\n1k,true\n")


@pytest.fixture(scope="session")
def gpu_cache_table(deployed):
    return deployed("cache-table", "seq,seq_k,batch,page_size\n1,1k,8,16\n256,256,2,16\n")


@pytest.fixture(scope="session")
def gpu_training_table(deployed):
    workload = "seq,varlen,backward\n1k,false,false\n1k,true,false\n1k,false,true\n1k,true,true\n"
    return deployed("training-table", workload)


PLACES = [pytest.param("cpu", marks=pytest.mark.dsl), pytest.param("cuda", marks=pytest.mark.gpu)]


def place_with(request, table):
    if request.param == "cuda":
        return SimpleNamespace(device="cuda", table=request.getfixturevalue(table))
    request.getfixturevalue("emulated_card")
    return SimpleNamespace(device="cpu", table=None)


@pytest.fixture(params=PLACES)
def place(request):
    """A device, and the table that serves causal bf16 attention at hd 64 on it. None is the shipped tables."""
    return place_with(request, "gpu_table")


@pytest.fixture(params=PLACES)
def cache_place(request):
    """Likewise, with a table that has only kernels for a cache."""
    return place_with(request, "gpu_cache_table")


@pytest.fixture(params=PLACES)
def training_place(request):
    """Likewise, with a table that also has backward kernels."""
    return place_with(request, "gpu_training_table")
