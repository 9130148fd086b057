"""The folder in which a qualification works, and the making of its archive."""

import fcntl
import json
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from fmhatune.build.provider import KernelProvider
from fmhatune.errors import UsageError
from fmhatune.host.paths import followed, replacing, require_writable
from fmhatune.qualify import archive
from fmhatune.qualify.archive import DATABASE, EXPORT, FAILURES, JOURNAL, SUMMARY
from fmhatune.qualify.journal import Journal
from fmhatune.qualify.privacy import scrubbed, scrubber
from fmhatune.qualify.summary import summary
from fmhatune.records import Result, Study, Variant
from fmhatune.store.merge import copy_for_others
from fmhatune.store.results import Store
from fmhatune.workers.fork_server import ForkServer, WorkerLost
from fmhatune.workers.threads import in_background

_EXPORTER = "fmhatune.qualify.exporting"
_WORKER_SECONDS = 120
_LAUNCHES_AT_ONCE = 4
_ABOUT = "launch-case.json"  # It is written last, so a failure's folder that has it is whole.
_SUBJECT = ("arch", "gpu", "driver", "source_hash", "dsl_version")


def _claim(folder: Path, out: Path) -> int:
    """Makes the folder and locks it, with what the archive holds unless a killed run left more. Gives the lock."""
    require_writable(out)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            Path(scratch, FAILURES).mkdir()
            if out.exists() and out.stat().st_size:
                archive.unpack(out, Path(scratch))
            Path(scratch).rename(folder)
    if not (folder / FAILURES).is_dir():
        raise UsageError(f"{folder} is in the way: `tune qualify` works in a folder of that name")
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise UsageError(f"another `tune qualify` is writing {out}") from None
    return lock


class Workspace:
    """`FILE.work`, beside the archive. It holds the database, the journal, the export and the launch folders.

    `study` is any study of the run. The folder is removed once the last archive is written.
    """

    launch_writer = "fmhatune.qualify.launch_folder:write_launch_folder"

    def __init__(self, out: Path, provider: KernelProvider, study: Study) -> None:
        self._out, self._provider, self._study = out, provider, study
        self._folder = followed(out).with_name(f"{followed(out).name}.work")
        self._claim = _claim(self._folder, out)
        self.store = Store(self._folder / DATABASE)
        self.journal = Journal(self._folder, {name: getattr(study, name) for name in _SUBJECT})
        self._exporter = ForkServer([_EXPORTER], {"CUDA_VISIBLE_DEVICES": ""})
        self._launcher: ForkServer | None = None
        self._launches: dict[str, Future[None]] = {}
        self._launching = threading.Semaphore(_LAUNCHES_AT_ONCE)
        self._lock, self._packing, self._sealed = threading.Lock(), threading.Lock(), False

    def _write_launch(self, launcher: ForkServer, failure: Result) -> None:
        problem, folder = failure.study.problem, self._folder / FAILURES / failure.id
        with self._launching:
            try:
                kernel = self._provider.fetch(Variant(failure.study.arch, problem.spec, failure.config))
                arguments = kernel.folder, problem, failure.detail or "", folder
                about = {"case": launcher.run(self.launch_writer, *arguments, timeout=_WORKER_SECONDS)}
            except (UsageError, WorkerLost) as error:
                about = {"error": str(error)}
        with self._packing:
            if not self._sealed:
                with replacing(folder / _ABOUT) as scratch:
                    scratch.write_text(json.dumps(about))

    def keep_launch(self, result: Result) -> None:
        """Starts to write a launch folder, if the result is the failure of a variant that compiled and has none."""
        if result.status in ("ok", "build_failed") or (self._folder / FAILURES / result.id / _ABOUT).exists():
            return
        with self._lock:
            if result.id not in self._launches and result.study.source_hash == self._study.source_hash:
                env = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
                self._launcher = self._launcher or ForkServer([self.launch_writer.partition(":")[0]], env)
                self._launches[result.id] = in_background(self._write_launch, self._launcher, result)

    def _catch_up(self, seconds: float) -> bool:
        """Writes the export and the missing launch folders, within about so long. True if the export is up to date."""
        deadline = time.monotonic() + seconds
        export = in_background(
            lambda: self._exporter.run(f"{_EXPORTER}:write_export", self._folder, self._study, timeout=seconds)
        )
        for result in self.store.results():
            self.keep_launch(result)
        wait([export, *self._launches.values()], deadline - time.monotonic())
        return export.done() and not export.exception()

    def _failure(self, result: Result) -> dict[str, Any]:
        about = self._folder / FAILURES / result.id / _ABOUT
        lacking = "it did not compile" if result.status == "build_failed" else "it was not written in time"
        launch = json.loads(about.read_bytes()) if about.exists() else {"error": lacking}
        if "case" in launch:
            launch["folder"] = f"{FAILURES}/{result.id}"
        return {"result": result.to_json(), "launch": launch}

    def _pack(self, export_is_current: bool) -> dict[str, Any]:
        scrub = scrubber()
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            copy_for_others(self.store, copy := Path(scratch, DATABASE), scrub)
            results, database = Store(copy).results(), copy.read_bytes()
        failures = [self._failure(result) for result in results if result.status != "ok"]
        export = [path for path in [self._folder / EXPORT] if path.exists()]
        found = {"results": len(results), "export_is_current": bool(export) and export_is_current, "failures": failures}
        content: dict[str, Any] = scrubbed(self.journal.content() | found, scrub)
        members = {JOURNAL: json.dumps(content, indent=1).encode(), SUMMARY: summary(content).encode()}
        members |= {DATABASE: database} | {path.name: path.read_bytes() for path in export}
        for name in filter(None, (failure["launch"].get("folder") for failure in failures)):
            members |= {f"{name}/{path.name}": path.read_bytes() for path in (self._folder / name).glob("[!.]*")}
        archive.write_archive(self._out, members)
        return content

    def checkpoint(self) -> None:
        """Writes the archive as things stand, so that there is one even if the machine is taken away."""
        export_is_current = self._catch_up(_WORKER_SECONDS)
        with self._packing:
            if not self._sealed:
                self._pack(export_is_current)

    def seal(self, seconds: float) -> dict[str, Any]:
        """Writes the last archive, and gives its journal. What is not ready after so long is left out of it."""
        self.journal.close()
        try:
            export_is_current = self._catch_up(seconds)
            with self._packing:
                self._sealed = True
                content = self._pack(export_is_current)
        finally:
            servers = filter(None, (self._exporter, self._launcher))
            wait([in_background(server.close) for server in servers], seconds / 8)
            os.close(self._claim)
        with suppress(OSError):
            shutil.rmtree(self._folder)
        return content
