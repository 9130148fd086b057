"""The functions of the package's top level."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fmhatune.catalog.space import Narrowing
from fmhatune.errors import UsageError
from fmhatune.peers.own import own_peers
from fmhatune.search.campaign import Campaign, TuningOptions, tuning_contexts
from fmhatune.search.loop import Budget, Outcome
from fmhatune.store.choose import in_order
from fmhatune.store.flatten import flatten
from fmhatune.store.results import Store
from fmhatune.store.speeds import all_placed
from fmhatune_kernels.problem import Problem

if TYPE_CHECKING:
    import pandas


def _plain(value: Any) -> Any:
    """Python's own number for a NumPy scalar, which SQLite and JSON would not take. A window may hold two."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, tuple | list) else value


def tune(
    hd: int,
    seq: int,
    *,
    trials: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    arch: str = "auto",
    timing: str = "sustained",
    knobs: Narrowing | None = None,
    config: Mapping[str, object] | None = None,
    bundle: Path | str | None = None,
    family: Path | str | None = None,
    until_settled: bool = False,
    label: str | None = None,
    db: Path | str = "results.db",
    devices: str | None = None,
    ray: str | None = None,
    peers: Sequence[str] = (),
    **shape: Any,
) -> Outcome:
    """Does what `tune fmha` does. `shape` takes the other problem flags, such as `kv_heads` and `window`."""
    hd, seq, trials, seconds, seed, until_settled = _plain((hd, seq, trials, seconds, seed, until_settled))
    problem = Problem.of(hd, seq, **{name: _plain(value) for name, value in shape.items()})
    knobs = {name: _plain(values) for name, values in (knobs or {}).items()}
    store = Store(db)
    if (trials is not None and trials < 1) or (seconds is not None and seconds <= 0):
        raise UsageError("trials and seconds must be more than 0")
    campaign = Campaign(store, [problem], Budget(trials, seconds, until_settled), knobs, config, label, seed)
    own = own_peers([peers] if isinstance(peers, str) else peers, Path(db))
    with tuning_contexts(TuningOptions(arch, timing, bundle, family, devices=devices, ray=ray, peers=own)) as contexts:
        if len(contexts) > 1:
            raise UsageError("the devices are of several models, and a call gives one result: choose those of one")
        return campaign.run(contexts)[0]


def results(db: Path | str = "results.db") -> "pandas.DataFrame":
    """Every stored result, failures included, with a column for each part of the problem and each knob.

    `tflops` and `time_us` can be compared within a study. A trial's own reading is in `raw_tflops` and `raw_time_us`.
    """
    import pandas

    if not Path(db).exists():
        raise UsageError(f"there is no database at {db}")
    stored = Store(db).results()
    names, rows = flatten(in_order(all_placed(stored, stored)))
    return pandas.DataFrame(rows, columns=names)
