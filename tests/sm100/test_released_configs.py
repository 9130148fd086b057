"""Configs of the first release, which had fewer knobs and a value that the search no longer tries."""

import json
from pathlib import Path

import pytest

from fmhatune.catalog.space import Space, complete, is_legal
from fmhatune.devices.emulator_worker import check
from fmhatune.records import Variant
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.sm100 import FAMILY

RELEASED = json.loads((Path(__file__).parent.parent / "released" / "machine_code.json").read_text())
VARIANTS = [
    Variant("sm100", Spec(**entry["spec"]), dict(zip(RELEASED["knobs"]["sm100"], entry["config"], strict=True)))
    for entry in RELEASED["variants"]
    if entry["arch"] == "sm100"
]


def test_they_are_legal_and_keep_their_meaning():
    for variant in VARIANTS:
        assert is_legal([FAMILY], variant.spec, variant.config)
        whole = complete([FAMILY], variant.spec, variant.config)
        assert FAMILY.plan(variant.spec, whole) == FAMILY.plan(variant.spec, variant.config)
        assert not FAMILY.caveats(whole)


def test_a_retired_value_is_searched_only_on_request():
    spec, few = Spec(256, "bf16", False), {"tile_n": [64], "kv_stages": [2]}
    assert "always" not in Space.of(FAMILY, spec, few).knobs["rescale"]
    assert Space.of(FAMILY, spec, few | {"rescale": ["always"]}).default["rescale"] == "always"


@pytest.mark.dsl
def test_one_builds_as_it_stands_and_passes_the_gate(compiler):
    variant = next(variant for variant in VARIANTS if variant.config["rescale"] == "always")
    verdict = check(compiler.fetch(variant).folder, variant.spec)
    assert (verdict.status, verdict.detail) == ("ok", None)
