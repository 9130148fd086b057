import gc
import json
import os
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from fmhatune.build import compiler as compiling
from fmhatune.build import link
from fmhatune.build.provider import open_provider
from fmhatune.catalog.space import Space
from fmhatune.devices.gpu import Gpu
from fmhatune.host import machine
from support.standins import CARD

ROOT = Path(__file__).parent.parent
# Compiled kernels outlive a test run, apart from the user's own.
os.environ["FMHATUNE_CACHE"] = str(Path(os.environ.get("FMHATUNE_CACHE") or ROOT / "build" / "cache").absolute())


def pytest_addoption(parser):
    parser.addoption("--bundle", type=lambda text: Path(text).absolute(), help="kernels for the GPU tests")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk torch, Transformers and all else that the tests import.


def pytest_runtest_setup(item):
    has_dsl = machine.installed("nvidia-cutlass-dsl")
    if item.get_closest_marker("dsl") and not has_dsl:
        pytest.skip("needs the CuTe DSL")
    if item.get_closest_marker("gpu") and not (machine.gpu_arch() and (has_dsl or item.config.getoption("bundle"))):
        pytest.skip("needs an SM90 or SM100 GPU, and the DSL or --bundle")


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    """So that the defaults, results.db and configs/, are never the committed ones."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def whole_lines(monkeypatch):
    """pytest-xdist's workers inherit a width, at which tables would wrap."""
    monkeypatch.delenv("COLUMNS", raising=False)


@pytest.fixture(scope="session", autouse=True)
def spaces_listed_once():
    """Listing a space takes a second or two, and hundreds of tests ask for the same few."""
    listed, list_space = {}, Space.of

    def space_of(family, spec, narrowing=None):
        key = (family.plan, family.default, family.knobs, tuple(family.lacks(spec)), spec, repr(narrowing or {}))
        if key not in listed:
            listed[key] = list_space(family, spec, narrowing)
        return listed[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Space, "of", space_of)
        yield


@pytest.fixture(scope="session")
def compiler():
    with closing(open_provider()) as provider:
        yield provider


@pytest.fixture(scope="session")
def provider(request):
    """The GPU tests' kernels."""
    with closing(open_provider(request.config.getoption("bundle"))) as opened:
        yield opened


@pytest.fixture(scope="session")
def bundle_flags(request):
    bundle = request.config.getoption("bundle")
    return ["--bundle", bundle] if bundle else []


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(machine, "cards", lambda: ())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def script(monkeypatch, tmp_path):
    """Swaps the compiler and the GPU for stand-ins, and returns a function that says how they misbehave."""
    monkeypatch.setenv("FMHATUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(machine, "cards", lambda: (CARD,))
    monkeypatch.setattr(compiling.Compiler, "entry_point", "support.standins:compile_into")
    monkeypatch.setattr(compiling.Compiler, "fetch_fa4", lambda *_: None)
    monkeypatch.setattr(compiling, "version", lambda _: "4.9.0")
    monkeypatch.setattr(link, "runtime_archive", lambda: None)
    monkeypatch.setattr(Gpu, "worker_class", "support.standins:GpuWorker")
    return lambda by_tile_n: monkeypatch.setenv("STAND_IN", json.dumps(by_tile_n))


@pytest.fixture
def tune(capsys):
    """Runs the command line. A string is split at spaces; later arguments are passed whole."""
    from fmhatune.cli.main import run

    def call(line, *more):
        capsys.readouterr()
        status = run([*line.split(), *map(str, more)])
        out, err = capsys.readouterr()
        value = json.loads(out) if "--json" in line and out else None
        return SimpleNamespace(status=status, out=out, err=err, json=value)

    return call
