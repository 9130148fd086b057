import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from fmhatune.catalog.families import family_of
from support.stored import STUDY, add

ROOT = Path(__file__).parents[2]


@pytest.fixture
def shipped(no_gpu):
    return Path(shutil.copy(ROOT / "results.db", "results.db"))


@pytest.fixture
def emulated(no_gpu):
    family = family_of("sm100")
    study = replace(STUDY, arch="sm100", gpu=None, driver=None, timing=None, source_hash=family.source_hash)
    for p_path, estimate in (("tmem", 900.0), ("smem", 800.0)):
        config = {**family.default(study.problem.spec), "p_path": p_path}
        add(study, config=config, evidence="emulated", time_us=None, estimated_tflops=estimate)
    return Path("results.db")


@pytest.fixture
def empty(no_gpu):
    Path("results.db").touch()
    return Path("results.db")
