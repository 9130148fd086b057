"""What a qualification has found so far: `qualify.json`, which a run resumes from and the summary is made of."""

import copy
import json
import threading
from pathlib import Path
from typing import Any

from fmhatune.host.paths import replacing
from fmhatune.qualify.archive import FORMAT, JOURNAL, VERSION, read_journal

_FINDINGS = ("knobs", "cells", "p_path", "model", "packed")


class Journal:
    """Sections of entries by key, saved at each change. It is safe to share between threads.

    Findings hold only for the `subject` that they were made on: a card, a driver, a DSL and a kernel source.
    """

    def __init__(self, folder: Path, subject: dict[str, Any]) -> None:
        self._path, self._lock, self._closed = folder / JOURNAL, threading.Lock(), False
        earlier = read_journal(self._path.read_bytes(), self._path) if self._path.exists() else {}
        findings = earlier if earlier.get("subject") == subject else {}
        self._content: dict[str, Any] = {
            "format": FORMAT,
            "version": VERSION,
            "subject": subject,
            "runs": earlier.get("runs", {}),
            **{section: findings.get(section, {}) for section in _FINDINGS},
        }

    def get(self, section: str, key: object) -> Any:
        return self._content[section].get(str(key))

    def record(self, section: str, key: object, entry: Any) -> None:
        with self._lock:
            if self._closed:
                return
            self._content[section][str(key)] = copy.deepcopy(entry)
            with replacing(self._path) as scratch:
                scratch.write_text(json.dumps(self._content), encoding="utf-8")

    def content(self) -> dict[str, Any]:
        with self._lock:
            return copy.deepcopy(self._content)

    def close(self) -> None:
        """Makes it ignore work that ends after the run has."""
        with self._lock:
            self._closed = True
