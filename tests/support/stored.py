"""Made-up results, for tests of the store."""

import shutil
from pathlib import Path

from fmhatune.catalog.families import family_of
from fmhatune.records import Resources, Result, Study
from fmhatune.store.results import Run, Store
from fmhatune_kernels.problem import Problem

STUDY = Study(
    Problem.of(64, 4096), "sm90", "NVIDIA H100", "580.1", "sustained", None, family_of("sm90").source_hash, "4.9.0"
)


def add(study=STUDY, db="results.db", **fields):
    fields = {"config": {"tile_n": 128}, "status": "ok", "evidence": "measured", "time_us": 100.0, **fields}
    result = Result(study, resources=Resources(1024, 0, 128, 0), **fields)
    Store(db).add(Run.start(study), result)
    return result


def write_many(count):
    for _ in range(count):
        add()


def copy_h200_results():
    """What release fd24972 shipped: whole searches on an H200, whose clock drifted between their trials."""
    return Path(shutil.copy(Path(__file__).with_name("h200.db"), "results.db"))
