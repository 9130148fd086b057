"""Compiled variants in one file, for a GPU host with no compiler.

A bundle is a .tar.xz whose first member, `manifest.json`, describes every kernel and holds every other member's
SHA-256. It names its own knobs, so it opens after the generators have changed.
"""

import hashlib
import io
import json
import lzma
import platform
import re
import tarfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fmhatune.build import cache
from fmhatune.build.artifact import FILES, Artifact, write_meta
from fmhatune.build.provider import KernelProvider
from fmhatune.catalog.families import SM_COUNTS, current_family, on_card
from fmhatune.catalog.space import Narrowing, Space, knobs_of, narrow
from fmhatune.errors import UsageError
from fmhatune.host import machine
from fmhatune.host.paths import replacing
from fmhatune.records import Variant, config_key
from fmhatune_kernels.family import FIRST_GENERATOR, Family
from fmhatune_kernels.problem import Problem, Spec

FORMAT, VERSION = "fmhatune-bundle", 2
_MANIFEST = "manifest.json"
_MEMBER = re.compile(r"[0-9a-f]{32}/[a-z]+\.[a-z]+")
_FA4_FILES = ("kernel.so", "call.json")
_MAX_MEMBER_BYTES = 2**28
_UNPACKED_LAYOUT = 2  # of a bundle in the cache
_UNREADABLE = (tarfile.TarError, lzma.LZMAError, EOFError, ValueError, KeyError, TypeError, AttributeError)

Fa4Folders = Mapping[tuple[str, Problem], Path]


def _family_key(arch: str, generator: str) -> str:
    return arch if generator == FIRST_GENERATOR else f"{arch}/{generator}"


def _fa4_for_each_card(provider: KernelProvider, fa4: Fa4Folders) -> dict[tuple[str, Problem, int], Path]:
    """FlashAttention-4 for every number of SMs that the bundle may meet: the usual cards', and this machine's.

    The commonest card's comes last, since that is the one which the first release takes.
    """
    folders = {}
    for (arch, problem), folder in fa4.items():
        commonest, *others = SM_COUNTS[arch]
        for sm_count in sorted({*others, machine.sm_count(arch) or commonest} - {commonest}):
            with suppress(UsageError):
                if other := provider.fetch_fa4(arch, problem, sm_count):
                    folders[arch, problem, sm_count] = other
        folders[arch, problem, commonest] = folder
    return folders


def write_bundle(
    path: Path,
    provider: KernelProvider,
    artifacts: Iterable[Artifact],
    fa4: Fa4Folders | None = None,
    problems: Iterable[Problem] = (),
) -> None:
    """Writes the artifacts as one bundle.

    `problems` are those that it was built for; its kernels serve any of the same spec. `fa4` has FlashAttention-4
    as it is built for the commonest card.
    """
    kernels = list({artifact.folder: artifact for artifact in artifacts}.values())
    peers = _fa4_for_each_card(provider, fa4 or {})
    # Like files go together, which compresses better.
    files = [kernel.folder / name for name in FILES for kernel in kernels if not kernel.error]
    files += [file for kind in ("*.so", "call.json") for folder in peers.values() for file in sorted(folder.glob(kind))]
    members = {f"{file.parent.name}/{file.name}": file for file in files}
    manifest = {
        "format": FORMAT,
        "version": max((kernel.variant.format_version(kernel.signature) for kernel in kernels), default=1),
        "cpu": platform.machine(),
        "dsl_version": provider.dsl_version,
        "families": {
            _family_key(arch, generator): {"source_hash": family.source_hash, "knobs": knobs_of(family)}
            for arch, generator in sorted({(kernel.variant.arch, kernel.variant.generator) for kernel in kernels})
            if (family := provider.family(arch, generator))
        },
        "family_name": provider.family_name,
        "problems": [problem.to_json() for problem in problems],
        "kernels": [{"folder": kernel.folder.name, **kernel.to_json()} for kernel in kernels],
        "fa4": [
            {"folder": folder.name, "arch": arch, "problem": problem.to_json(), "sm_count": sm_count}
            for (arch, problem, sm_count), folder in peers.items()
        ],
        "sha256": {name: cache.sha256(file) for name, file in members.items()},
    }
    with replacing(path) as scratch, tarfile.open(scratch, "w:xz", preset=3) as tar:
        _add(tar, _MANIFEST, json.dumps(manifest).encode())
        for name, file in members.items():
            _add(tar, name, file.read_bytes())


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


def _read(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    if not member.isreg() or member.size > _MAX_MEMBER_BYTES or not (file := tar.extractfile(member)):
        raise ValueError(f"{member.name!r} is not a plain file of a kernel's size")
    return file.read()


def _read_manifest(path: Path, tar: tarfile.TarFile) -> dict[str, Any]:
    first = tar.next()
    manifest: dict[str, Any] = json.loads(_read(tar, first)) if first and first.name == _MANIFEST else {}
    if manifest.get("format") != FORMAT:
        raise UsageError(f"{path} is not a bundle: make one with `tune build`")
    if manifest["version"] > VERSION:
        raise UsageError(f"{path} is a bundle of version {manifest['version']}, from a newer fmhatune: upgrade")
    if manifest["cpu"] != platform.machine():
        raise UsageError(f"{path} was built for cpu {manifest['cpu']!r}, and this host is {platform.machine()}")
    return manifest


def _extract(tar: tarfile.TarFile, stream: lzma.LZMAFile, hashes: Mapping[str, str], into: Path) -> None:
    """Extracts the members that the manifest lists.

    Each must have a name of our form, and the bytes that its hash promises.
    """
    missing = set(hashes)
    while member := tar.next():
        if member.name not in missing or not _MEMBER.fullmatch(member.name):
            raise ValueError(f"{member.name!r} does not belong in it")
        data = _read(tar, member)
        if hashlib.sha256(data).hexdigest() != hashes[member.name]:
            raise ValueError(f"the hash of {member.name} is wrong")
        (into / member.name).parent.mkdir(exist_ok=True)
        (into / member.name).write_bytes(data)
        missing.remove(member.name)
    if missing:
        raise ValueError(f"{min(missing)!r} is missing")
    while stream.read(2**20):  # The stream's own checksum, which covers the manifest, comes last.
        pass


class Bundle(KernelProvider):
    """Provides the variants in a bundle. It unpacks beside the compiler's cache, never into it."""

    compiles = False
    jobs = min(machine.cores(), 4)

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            root = cache.entry("bundles", cache.sha256(path), _UNPACKED_LAYOUT)
            with lzma.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
                manifest = _read_manifest(path, tar)
                self._index(root, manifest)
                if not cache.is_whole(root):
                    cache.publish(root, lambda scratch: self._unpack(tar, stream, manifest["sha256"], scratch))
        except UsageError:
            raise
        except OSError as error:
            raise UsageError(f"cannot read the bundle {path}: {error.strerror or error}") from error
        except _UNREADABLE as error:
            raise UsageError(f"the bundle {path} is damaged: {error}") from error

    def _unpack(self, tar: tarfile.TarFile, stream: lzma.LZMAFile, hashes: Mapping[str, str], into: Path) -> None:
        """Gives each kernel a folder like one that the compiler makes."""
        _extract(tar, stream, hashes, into)
        for artifacts in self._artifacts.values():
            for artifact in artifacts.values():
                if not artifact.error:
                    write_meta(artifact, into / artifact.folder.name)

    def _index(self, root: Path, manifest: dict[str, Any]) -> None:
        def folder(entry: dict[str, Any], files: Iterable[str]) -> Path:
            if not all(f"{entry['folder']}/{name}" in manifest["sha256"] for name in files):
                raise ValueError(f"it lacks the files of {entry['folder']!r}")
            return root / str(entry["folder"])

        self.dsl_version = str(manifest["dsl_version"])
        self.family_name = None if manifest["family_name"] is None else str(manifest["family_name"])
        self.problems = [Problem(**problem) for problem in manifest["problems"]]
        self._hashes = {key: str(family["source_hash"]) for key, family in manifest["families"].items()}
        self._knobs = {
            key: {name: tuple(values) for name, values in family["knobs"].items()}
            for key, family in manifest["families"].items()
        }
        self._artifacts: dict[tuple[str, Spec], dict[str, Artifact]] = {}
        for entry in manifest["kernels"]:
            artifact = Artifact.from_json(folder(entry, () if entry["error"] else FILES), entry)
            variant = artifact.variant
            knobs = self._knobs[_family_key(variant.arch, variant.generator)]
            if not all(variant.config[name] in values for name, values in knobs.items()):
                raise ValueError("a kernel has a knob value that its generator lacks")
            self._artifacts.setdefault((variant.arch, variant.spec), {})[config_key(variant.config)] = artifact
        self._fa4: dict[tuple[str, Problem], dict[int, Path]] = {}
        for peer in manifest["fa4"]:
            sm_count = int(peer.get("sm_count") or SM_COUNTS[peer["arch"]][0])
            self._fa4.setdefault((peer["arch"], Problem(**peer["problem"])), {})[sm_count] = folder(peer, _FA4_FILES)

    def resolve_arch(self, arch: str) -> str:
        archs = list(dict.fromkeys(key.partition("/")[0] for key in self._hashes))
        if arch == "auto" and not machine.gpu_arch() and len(archs) == 1:
            arch = archs[0]
        arch = machine.resolve_arch(arch)
        if arch not in archs:
            raise UsageError(f"{self.path} holds kernels for arch {', '.join(archs)}, not {arch}")
        return arch

    def _variants(self, arch: str, spec: Spec) -> list[Variant]:
        return [artifact.variant for artifact in self._artifacts.get((arch, spec), {}).values()]

    def generators(self, arch: str, spec: Spec) -> list[str]:
        return list(dict.fromkeys(variant.generator for variant in self._variants(arch, spec))) or [FIRST_GENERATOR]

    def family(self, arch: str, generator: str = FIRST_GENERATOR) -> Family | None:
        family = current_family(arch, self._hashes.get(_family_key(arch, generator), ""))
        return on_card(family, machine.sm_count(arch)) if family else None

    def source_hashes(self, arch: str, generator: str = FIRST_GENERATOR) -> tuple[str, ...]:
        if (key := _family_key(arch, generator)) not in self._hashes:
            raise UsageError(f"{self.path} has no {arch} kernel of the generator {generator}")
        return (self._hashes[key],)

    def space_of(self, arch: str, spec: Spec, generator: str, narrowing: Narrowing) -> Space:
        """One family's variants in the bundle.

        Their centre is the first that was put in, which `tune build` makes the default.
        """
        configs = [variant.config for variant in self._variants(arch, spec) if variant.generator == generator]
        knobs = narrow(self._knobs[_family_key(arch, generator)], narrowing) if configs else {}
        points = [tuple(c[name] for name in knobs) for c in configs if all(c[name] in knobs[name] for name in knobs)]
        if not points:
            raise UsageError(f"{self.path} has no {arch} kernel {'with those knobs ' * bool(configs)}for {spec}")
        return Space(knobs, points, configs[0])

    def offers(self, variant: Variant) -> bool:
        return config_key(variant.config) in self._artifacts.get((variant.arch, variant.spec), {})

    def fetch(self, variant: Variant) -> Artifact:
        return self._artifacts[variant.arch, variant.spec][config_key(variant.config)]

    def _nearest_fa4(self, arch: str, problem: Problem, sm_count: int | None) -> int | None:
        """The number of SMs, nearest to `sm_count`, for which the bundle holds FlashAttention-4."""
        wanted = sm_count or SM_COUNTS[arch][0]
        return min(self._fa4.get((arch, problem), ()), key=lambda built_for: abs(built_for - wanted), default=None)

    def fetch_fa4(self, arch: str, problem: Problem, sm_count: int | None = None) -> Path | None:
        built_for = self._nearest_fa4(arch, problem, sm_count)
        return self._fa4[arch, problem][built_for] if built_for else None

    def fa4_handicap(self, arch: str, problem: Problem, sm_count: int | None) -> str | None:
        built_for = self._nearest_fa4(arch, problem, sm_count)
        if built_for and sm_count and built_for != sm_count:
            return f"the bundle's FlashAttention-4 was built for {built_for} SMs, and this card has {sm_count}"
        return None
