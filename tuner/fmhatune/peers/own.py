"""The peers that `--peer` names: a function in a user's file, or the best variant of the family in one."""

import symtable
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fmhatune.build.provider import open_provider
from fmhatune.build.script import Script
from fmhatune.catalog.families import families_in
from fmhatune.errors import UsageError
from fmhatune.records import Variant, config_key
from fmhatune.store.choose import nearest_winners
from fmhatune.store.results import Store
from fmhatune_kernels.problem import Problem


@dataclass(frozen=True)
class OwnPeer:
    """With no `function` it is the file's family, whose results are in `db`."""

    file: Path
    function: str | None
    db: Path

    @property
    def name(self) -> str:
        return f"{self.file.name}:{self.function}" if self.function else self.file.name

    def fetch(self, arch: str, problem: Problem) -> tuple[Path, str | None]:
        """The folder of its kernel for the problem, and for a family a line that says which variant that is."""
        if self.function:
            return Script(str(self.file.resolve()), self.function).folder(), None
        with closing(open_provider(jobs=1, family=self.file, launchers=True)) as provider:
            provider.require_support(provider.resolve_arch(arch), problem)
            stored = Store(self.db).bests({"arch": [arch], "family": [provider.family_name]})
            winners = (Variant(arch, problem.spec, result.config) for result in nearest_winners(stored, problem))
            tuned = next(filter(provider.offers, winners), None)
            variant = tuned or Variant(arch, problem.spec, provider.complete_for(arch, problem, {}))
            if (artifact := provider.fetch(variant)).error:
                raise UsageError(f"it did not build: {artifact.error}")
        return artifact.folder, f"its {'best stored' if tuned else 'default'} config, {config_key(variant.config)}"


def _names_in(file: Path) -> set[str] | None:
    """The names that a file may define, found without running it. None if it takes them from `import *`."""
    try:
        source = file.read_bytes()
        table = symtable.symtable(source, str(file), "exec")  # type: ignore[arg-type]
    except OSError as error:
        raise UsageError(f"--peer cannot read {file}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"--peer cannot read {file} as Python: {error}") from None
    return None if b"import *" in source else set(table.get_identifiers())


def _parsed(text: str, db: Path) -> OwnPeer:
    path, _, function = (text, "", "") if text.endswith(".py") else text.rpartition(":")
    if not (path.endswith(".py") and (function.isidentifier() or path == text)):
        raise UsageError(f"--peer takes FILE.py:NAME, or the FILE.py of a family, not {text!r}")
    names = _names_in(file := Path(path))
    if function and names is not None and function not in names:
        raise UsageError(f"{file} has no function {function}")
    if not function:
        if names is not None and not names & {"FAMILY", "FAMILIES"}:
            raise UsageError(f"{file} sets no FAMILY: name a function in it, as in --peer {file}:NAME")
        families_in(file)
    return OwnPeer(file, function or None, db)


def own_peers(texts: Sequence[str] | None, db: Path) -> tuple[OwnPeer, ...]:
    """Reads the values of `--peer`. A slip in one is refused here, before a search is spent on it."""
    by_name: dict[str, OwnPeer] = {}
    for text in texts or ():
        peer = _parsed(text, db)
        if by_name.setdefault(peer.name, peer).file.resolve() != peer.file.resolve():
            raise UsageError(f"two peers would be stored as {peer.name}: rename one of the files")
    return tuple(by_name.values())
