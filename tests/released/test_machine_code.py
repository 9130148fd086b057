"""The SM90 configs that the release measured, and the digest by which benchmarks/same_code.py compares machine code."""

import json
from pathlib import Path

import pytest

from fmhatune.build.cubin import device_code_digest, embedded_cubin
from fmhatune.catalog.space import is_legal
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.sm90 import FAMILY
from support.samples import default

RELEASED = json.loads(Path(__file__).with_name("machine_code.json").read_text())


def test_the_releases_configs_are_legal():
    entries = [entry for entry in RELEASED["variants"] if entry["arch"] == "sm90"]
    assert len(entries) > 200
    for entry in entries:
        config = dict(zip(RELEASED["knobs"]["sm90"], entry["config"], strict=True))
        assert is_legal([FAMILY], Spec(**entry["spec"]), config), entry


@pytest.mark.dsl
def test_the_digest_follows_an_instruction_and_not_a_name(compiler):
    original = (compiler.fetch(default("sm90", 64, causal=True)).folder / "kernel.o").read_bytes()
    renamed = original.replace(b"attention", b"ATTENTION")
    assert renamed != original
    assert device_code_digest(renamed) == device_code_digest(original)
    edited = bytearray(embedded_cubin(original))
    edited[len(edited) // 2] ^= 1  # Most of a cubin is SASS.
    assert device_code_digest(bytes(edited)) != device_code_digest(original)
