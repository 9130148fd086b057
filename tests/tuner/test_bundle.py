import io
import json
import tarfile
from pathlib import Path

import pytest

from fmhatune.build import compiler, link
from fmhatune.errors import UsageError

PROBLEM = "--hd 64 --seq 4k"


@pytest.fixture
def bundle(tune, script, monkeypatch):
    script({112: {"build": "abort"}})
    assert tune(f"build {PROBLEM} --config {{}} --set tile_n=96,112,128 --all --out k.bundle").status == 0

    def no_dsl():
        raise UsageError("the DSL is not installed")

    monkeypatch.setattr(link, "runtime_archive", no_dsl)
    monkeypatch.setenv("FMHATUNE_CACHE", str(Path("host").absolute()))
    return Path("k.bundle")


def rewrite(bundle, change):
    with tarfile.open(bundle) as tar:
        members = {member.name: tar.extractfile(member).read() for member in tar}
    manifest = json.loads(members["manifest.json"])
    change(members, manifest)
    members["manifest.json"] = json.dumps(manifest).encode()
    with tarfile.open(bundle, "w:xz") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


def test_a_host_with_no_compiler_tunes_from_a_bundle(tune, bundle):
    assert tune(f"fmha {PROBLEM}").status == 2
    trials = tune(f"fmha {PROBLEM} --bundle {bundle} --json").json["trials"]
    assert {t["config"]["tile_n"]: t["status"] for t in trials} == {128: "ok", 112: "build_failed", 96: "ok"}
    assert [path.name for path in Path("host").iterdir()] == ["bundles"]


def test_results_carry_the_bundles_source_hash(tune, bundle):
    rewrite(bundle, lambda _, manifest: manifest["families"]["sm90"].update(source_hash="older"))
    assert tune(f"fmha {PROBLEM} --bundle {bundle} --json").json["best"]["source_hash"] == "older"


def test_a_damaged_cache_is_unpacked_again(tune, bundle):
    tune(f"check {PROBLEM} --bundle {bundle}")
    library = next(Path("host").rglob("kernel.so"))
    whole = library.read_bytes()
    library.write_bytes(b"")
    assert tune(f"check {PROBLEM} --bundle {bundle}").status == 0
    assert library.read_bytes() == whole


def _escape(members, manifest):
    import hashlib

    members["../../../escaped.so"] = b"x"
    manifest["sha256"]["../../../escaped.so"] = hashlib.sha256(b"x").hexdigest()


DAMAGE = {
    "hash of": lambda members, _: members.update({list(members)[1]: b"other code"}),
    "is missing": lambda members, _: members.popitem(),
    "does not belong": _escape,
    "lacks the files": lambda _, manifest: manifest["kernels"][0].update(folder="../.."),
    "newer fmhatune": lambda _, manifest: manifest.update(version=3),
    "built for cpu": lambda _, manifest: manifest.update(cpu="z80"),
    "not a bundle": lambda _, manifest: manifest.clear(),
    "damaged": lambda _, manifest: manifest.pop("kernels"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_bundle_is_refused_and_leaves_nothing(tune, bundle, cause):
    rewrite(bundle, DAMAGE[cause])
    done = tune(f"fmha {PROBLEM} --bundle {bundle}")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert cause in done.err
    assert not [path for path in Path("host").rglob("*") if path.is_file()]
    assert not Path("results.db").exists()
    assert not Path("escaped.so").exists()


def test_any_cut_or_flipped_byte_is_noticed(tune, bundle):
    whole = bundle.read_bytes()
    for at in (0, 1, len(whole) // 3, len(whole) // 2, len(whole) - 20, len(whole) - 1):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            bundle.write_bytes(data)
            assert tune(f"fmha {PROBLEM} --bundle {bundle}").status == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--causal", "no sm90 kernel for hd 64, bf16, causal"),
        ("--arch sm100", "not sm100"),
        ("--set tile_n=32", "knobs"),
    ],
)
def test_a_bundle_says_what_it_lacks(tune, bundle, flags, cause):
    done = tune(f"fmha {PROBLEM} --bundle {bundle} {flags}")
    assert done.status == 2
    assert cause in done.err


@pytest.mark.usefixtures("script")
def test_a_damaged_build_is_made_again():
    from support.samples import default

    provider = compiler.Compiler()
    library = provider.fetch(default("sm90", 64)).folder / "kernel.so"
    library.write_text("half")
    provider.fetch(default("sm90", 64))
    provider.close()
    assert json.loads(library.read_text()) == default("sm90", 64).config
