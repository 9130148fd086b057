import json

import pytest

from fmhatune import machine
from fmhatune.build import compiler, link
from fmhatune.devices.gpu import Gpu

CARD = machine.Card("NVIDIA Stand-in", "sm90", "580.1", "GPU-0", 80 * 2**30)


@pytest.fixture
def script(monkeypatch, tmp_path):
    """Swaps the compiler and the GPU for stand-ins, and returns a function that says how they misbehave."""
    monkeypatch.setenv("FMHATUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(machine, "cards", lambda: (CARD,))
    monkeypatch.setattr(compiler.Compiler, "entry_point", "support.standins:compile_into")
    monkeypatch.setattr(compiler.Compiler, "fetch_fa4", lambda *_: None)
    monkeypatch.setattr(compiler, "version", lambda _: "4.9.0")
    monkeypatch.setattr(link, "runtime_archive", lambda: None)
    monkeypatch.setattr(Gpu, "station", "support.standins:Station")
    return lambda by_tile_n: monkeypatch.setenv("STAND_IN", json.dumps(by_tile_n))
