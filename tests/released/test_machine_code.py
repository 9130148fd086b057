"""Today's SM90 source compiles to the release's machine code. benchmarks/same_code.py checks every recorded variant."""

import json
from pathlib import Path

import pytest

from fmhatune.build.cubin import device_code_digest, embedded_cubin
from fmhatune_kernels.problem import Spec
from support.samples import default, name, with_extras

pytestmark = pytest.mark.dsl
RELEASED = json.loads(Path(__file__).with_name("machine_code.json").read_text())
# Other tests compile these too.
VARIANTS = [default("sm90", 64, causal=True), default("sm90", 128), with_extras("sm90")[5]]


def released_digest(variant):
    wanted = variant.arch, variant.spec, [variant.config[knob] for knob in RELEASED["knobs"][variant.arch]]
    entries = RELEASED["variants"]
    return next(each["device"] for each in entries if (each["arch"], Spec(**each["spec"]), each["config"]) == wanted)


def host_object(compiler, variant):
    return (compiler.fetch(variant).folder / "kernel.o").read_bytes()


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: f"{variant.arch}-{name(variant)}")
def test_a_variant_has_the_machine_code_of_the_release(compiler, variant):
    if compiler.dsl_version != RELEASED["dsl"]:
        pytest.skip(f"the digests are of DSL {RELEASED['dsl']}")
    assert device_code_digest(host_object(compiler, variant)) == released_digest(variant)


def test_the_digest_follows_an_instruction_and_not_a_name(compiler):
    original = host_object(compiler, VARIANTS[0])
    renamed = original.replace(b"attention", b"ATTENTION")
    assert renamed != original
    assert device_code_digest(renamed) == device_code_digest(original)
    edited = bytearray(embedded_cubin(original))
    edited[len(edited) // 2] ^= 1  # Most of a cubin is SASS.
    assert device_code_digest(bytes(edited)) != device_code_digest(original)
