"""A measurement belongs to the code that was measured, and a cached binary to the text that it was built from."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fmhatune.catalog.families import families_in
from fmhatune_kernels.fingerprint import PACKAGE, build_fingerprint, code_fingerprint

MAIN = '''"""A generator."""
import math
from dataclasses import dataclass

import helpers
from helpers import LANES, scaled


@dataclass
class Plan:
    rows: int
    columns: int

    def area(self):
        return self.rows * self.columns


def generate(plan, first=True):
    from late import finish

    low, high = math.floor(plan.area()), scaled(plan.rows, factor=LANES)
    return finish([each - low for each in (high, helpers.offset(1, 2))], Plan(rows=first, columns=0))
'''
HELPERS = """LANES = 32


def scaled(value, factor):
    return value * factor


def offset(value, by):
    return value - by


def unused():
    return 1
"""
FILES = {"main.py": MAIN, "helpers.py": HELPERS, "late.py": "def finish(*values):\n    return values\n"}


def fingerprints(folder, *changes):
    folder = Path(folder).absolute()
    folder.mkdir()
    for name, text in FILES.items():
        for old, new in changes:
            text, name = re.sub(old, new, text), re.sub(old, new, name)
        (folder / name).write_text(text)
    roots = [(folder / "main.py", "generate")]
    return code_fingerprint(roots), build_fingerprint(roots)


@pytest.mark.parametrize("change", [("A generator", "Another text"), ("= 32", "= (\n32  # lanes\n)")])
def test_comments_and_layout_change_nothing(change):
    assert fingerprints("before") == fingerprints("after", change)


@pytest.mark.parametrize(
    "change",
    [
        *((rf"\b{name}\b", "renamed") for name in ["low", "each", "LANES", "scaled", "factor", "by", "first"]),
        *((rf"\b{name}\b", "renamed") for name in ["Plan", "rows", "area", "helpers", "late"]),
        ("return 1", "return 2"),
    ],
    ids=str,
)
def test_a_rename_or_an_unused_edit_keeps_results_and_misses_the_cache(change):
    (code, build), (new_code, new_build) = fingerprints("before"), fingerprints("after", change)
    assert (code == new_code, build == new_build) == (True, False)


@pytest.mark.parametrize(
    "change",
    [
        ("= 32", "= 33"),
        ("= 32", "= 32.0"),
        ("math.floor", "math.ceil"),
        ("each - low", "each - high"),
        ("low, high =", "high, low ="),
        (r"offset\(value, by\)", "offset(by, value)"),
        (r"scaled\(value, factor\)", "scaled(factor, value)"),
        (r"scaled\(plan.rows", "scaled(plan.columns"),
        ("rows=first, columns=0", "columns=first, rows=0"),
        ("rows: int\n    columns: int", "columns: int\n    rows: int"),
        ("helpers.offset", "helpers.scaled"),
        ("first=True", "first=False"),
        ("return values", "return values[::-1]"),
        ("import math", "import cmath as math"),
        ("def unused", "LANES += 1\n\n\ndef unused"),
    ],
    ids=str,
)
def test_an_edit_that_matters_changes_both(change):
    (code, build), (new_code, new_build) = fingerprints("before"), fingerprints("after", change)
    assert (code == new_code, build == new_build) == (False, False)


def hashes_after(folder, file="problem.py", old="", new=""):
    """Of both architectures, in an edited copy of the package."""
    edited = shutil.copytree(PACKAGE, Path(folder, PACKAGE.name)) / file
    assert old in edited.read_text()
    edited.write_text(edited.read_text().replace(old, new))
    code = """import json; from fmhatune_kernels import sm90, sm100
print(json.dumps([[each.FAMILY.source_hash, each.FAMILY.build_hash] for each in (sm90, sm100)]))"""
    return json.loads(subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, check=True).stdout)


def test_edits_to_the_real_generators():
    before = sm90, sm100 = hashes_after("before")
    assert hashes_after("comment", "device/softmax.py", "import math\n", "import math  # why\n") == before
    other = hashes_after("other", "sm100/plan.py", "STORE_COLUMNS = 64", "STORE_COLUMNS = 32")
    assert other[0] == sm90
    assert not set(other[1]) & set(sm100)
    shared = hashes_after("problem", "problem.py", "self.window or self.softcap or self.varlen", "True")
    assert not {*shared[0], *shared[1]} & {*sm90, *sm100}


@pytest.mark.dsl
def test_a_users_generator_is_hashed_with_the_files_that_it_imports():
    example = (Path(__file__).parents[2] / "examples" / "warp_per_row.py").read_text()
    hashes = []
    for number, (comment, warp) in enumerate([("", 32), ("# A comment.\n", 32), ("", 16)]):
        (folder := Path(str(number))).mkdir()
        (folder / f"lanes{number}.py").write_text(f"WARP = {warp}\n")
        (folder / "mine.py").write_text(comment + example.replace("WARP = 32", f"from lanes{number} import WARP"))
        hashes.append(families_in(folder / "mine.py")[0].source_hash)
    assert hashes[0] == hashes[1] != hashes[2]
