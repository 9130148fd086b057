"""Writes a qualification's export. It runs in a worker, which can be ended when the time is up."""

import json
from pathlib import Path

from fmhatune.deploy import export
from fmhatune.host.paths import replacing
from fmhatune.qualify.archive import DATABASE, EXPORT
from fmhatune.records import Study
from fmhatune.store.choose import in_order
from fmhatune.store.results import Store


def write_export(folder: Path, like: Study) -> None:
    """Exports the best of each problem that was timed on the card, driver and kernels of the study `like`."""
    store = Store(folder / DATABASE)
    filters = {name: [getattr(like, name)] for name in ("arch", "gpu", "driver", "source_hash", "dsl_version")}
    if best := in_order(result for result in store.bests(filters) if result.time_us):
        text = json.dumps(export.document(store, best), indent=2) + "\n"
        with replacing(folder / EXPORT) as scratch:
            scratch.write_text(text, encoding="utf-8")
    else:
        (folder / EXPORT).unlink(missing_ok=True)  # It may be an earlier run's, of other kernels.
