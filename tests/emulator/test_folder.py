"""Launch folders, and input that is not what it should be."""

import json
import random
import re
import signal
from dataclasses import replace

import pytest
import torch

from emulator.handmade import element, launch, registers, tensor_map, wait, words
from fmhatune import emulator
from fmhatune.emulator.toolchain import cached, cxx_compiler
from fmhatune.errors import UsageError

DOUBLE = (
    f"{element('x', 4)} ld.global.b32 %r0, [%d7]; add.u32 %r0, %r0, %r0; {element('y', 4)} st.global.b32 [%d7], %r0;"
)


@pytest.fixture
def folder(tmp_path):
    emulator.save_launch(launch(DOUBLE, x=torch.arange(32, dtype=torch.int32), y=words(32)), tmp_path / "launch")
    return tmp_path / "launch"


def refusal(folder):
    with pytest.raises(UsageError) as caught:
        emulator.load_launch(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_saved_launch_runs_and_leaves_its_folder_alone(folder):
    loaded = emulator.load_launch(folder)
    assert emulator.run(loaded).findings == []
    assert loaded.tensor("y").tolist() == list(range(0, 64, 2))
    assert (folder / "y.bin").read_bytes() == bytes(128)
    [x, _] = json.loads((folder / "launch.json").read_text())["buffers"]
    assert x == {"name": "x", "address": loaded.buffers[0].address, "file": "x.bin", "dtype": "int32", "shape": [32]}


def test_views_keep_their_places_and_only_their_elements_are_saved(tmp_path):
    storage = torch.empty((1 << 30) + 64, dtype=torch.int32)  # Untouched, so it takes no memory.
    x, y = (storage.as_strided((2, 32), (1 << 30, 1), offset) for offset in (0, 32))
    x.copy_(torch.arange(64).view(2, 32)), y.zero_()
    repeated = torch.tensor([1.5, 2.5]).expand(3, 2)
    body = DOUBLE.replace("[%d7]", "[%d7+0x100000000]")
    emulator.save_launch(launch(body, x=x, y=y, repeated=repeated, empty=words(0, 3)), tmp_path)
    assert (tmp_path / "x.bin").stat().st_size == 256
    loaded = emulator.load_launch(tmp_path)
    assert emulator.run(loaded).findings == []
    assert loaded.tensor("y").tolist() == [[0] * 32, list(range(64, 128, 2))]
    assert torch.equal(loaded.tensor("repeated"), repeated)


@pytest.mark.parametrize(
    ("field", "value", "said"),
    [
        ("version", 2, "version 2"),
        ("grid", None, "grid is missing"),
        ("grid", [1, 1], "three sizes"),
        ("grid", [0, 1, 1], "a grid cannot be"),
        ("grid", [1 << 30, 1 << 15, 1], "too large"),
        ("block", [2048, 1, 1], "cannot be launched"),
        ("block", [32.0, 1, 1], "block must be"),
        ("cluster", [2, 1, 1], "cannot have clusters"),
        ("smem", 1 << 20, "shared memory"),
        ("smem", -1, "shared memory"),
        ("params", [], "takes 2 parameters"),
        ("params", ["00", "00"], "takes 8 bytes"),
        ("params", ["zz", 1], "hex"),
        ("buffers", [1], "name is missing"),
        ("file", "../secret", "outside the launch folder"),
        ("file", "/dev/zero", "outside the launch folder"),
        ("file", "absent.bin", "no file"),
        ("file", "a\0b", "cannot read"),
        ("name", "../y", "cannot be named"),
        ("name", "y", "two buffers"),
        ("dtype", "complex", "unknown dtype"),
        ("shape", [33], "needs 132"),
        ("shape", [31], "at most 124"),
        ("shape", [1 << 40, 1 << 40], "too large"),
        ("shape", [-1], "none negative"),
        ("strides", [1, 1], "a stride for each"),
        ("address", -4, "cannot be at"),
        ("address", 1 << 62, "cannot be at"),
    ],
)
def test_a_malformed_description_gets_one_line(folder, field, value, said):
    description = json.loads((folder / "launch.json").read_text())
    (description if field in description else description["buffers"][0])[field] = value
    (folder / "launch.json").write_text(json.dumps(description))
    assert said in refusal(folder)


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff\xfe{", b"[" * 100_000, b'{"version": ' + b"1" * 5000 + b"}"], ids=range(5)
)
@pytest.mark.parametrize("name", ["launch.json", "kernel.ptx"])
def test_a_file_of_nonsense_gets_one_line(folder, name, content):
    (folder / name).write_bytes(content)
    assert refusal(folder)


def test_a_link_cannot_lead_out_of_the_folder(folder):
    (folder / "x.bin").rename(folder.parent / "elsewhere")
    (folder / "x.bin").symlink_to(folder.parent / "elsewhere")
    assert "outside the launch folder" in refusal(folder)
    assert "no file" in refusal(folder / "absent")


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("bra NOWHERE;", "no label NOWHERE"),
        ("mov.b32 %nothing, 0;", "not a declared register"),
        ("mov.b64 %r0, 0;", "wrong type"),
        ("add.u32 %r0, %t;", "too few operands"),
        ("@%t ret;", "not a declared predicate"),
        ("ret", "expected"),
        ("{" * 1000, "nest too deeply"),
    ],
    ids=range(7),
)
def test_malformed_ptx_names_its_line(body, said):
    with pytest.raises(UsageError, match=f"PTX line 1[01]: .*{said}"):
        emulator.run(launch(body))


def test_scrambled_launches_end_in_a_finding_or_a_refusal():
    source = torch.zeros(16, 64, dtype=torch.bfloat16)
    body = f"""@%first mbarrier.init.shared.b64 [%s+2048], 1; bar.sync 0;
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+2048], 2048;
        @%first cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes
            [%s], [%map, {{0, 0}}], [%s+2048];
        {wait("%s+2048")} ldmatrix.sync.aligned.m8n8.x4.shared.b16 {registers(4, 4)}, [%s]; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16
            {registers(0, 4)}, {registers(4, 4)}, 0x1000080040, 0, 1, 1, 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {DOUBLE}"""
    original = launch(
        body, smem=2056, maps={"map": tensor_map(source, (16, 64), 128)}, x=words(32), y=words(32), source=source
    )
    assert emulator.run(original).findings == []
    chance, tokens, ends = random.Random(0), re.findall(r"[\w%]+|\W", original.ptx), set()
    for seed in range(3000):
        changed, params = list(tokens), [bytearray(param) for param in original.params]
        if seed % 4:
            changed[chance.randrange(len(changed))] = chance.choice([*tokens, "", "-1", "4294967295", "65536"])
        else:
            params[-1][chance.randrange(64)] = chance.randrange(256)
        try:
            scrambled = replace(original, ptx="".join(changed), params=tuple(map(bytes, params)))
            ends.update(finding.kind for finding in emulator.run(scrambled, seed, step_limit=10_000).findings)
        except UsageError:
            ends.add("refused")
    assert ends >= {"refused", "unsupported", "bounds", "deadlock", "invalid"}


def test_an_interrupt_stops_a_run():
    endless = launch("AGAIN: bra AGAIN;")
    assert emulator.run(endless, step_limit=1).findings[0].kind == "step_limit"
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            emulator.run(endless, step_limit=1 << 60)
    finally:
        signal.signal(signal.SIGVTALRM, before)


def test_the_compiler_runs_once_for_the_same_input(tmp_path, monkeypatch):
    monkeypatch.setenv("FMHATUNE_CACHE", str(tmp_path))
    command = [*cxx_compiler(), "-c", "-x", "c++", "-"]
    with pytest.raises(UsageError, match="failed for the emulator"):
        cached("unit.o", [b"one"], command, "not C++")
    made = cached("unit.o", [b"one"], command, "int one;")
    assert cached("unit.o", [b"one"], command, "not C++") == made != cached("unit.o", [b"two"], command, "int two;")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UsageError, match=r"needs a C\+\+20 compiler"):
        cxx_compiler()
