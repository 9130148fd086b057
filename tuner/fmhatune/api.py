"""The functions of the package's top level."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fmhatune.build.supply import space_for
from fmhatune.errors import UsageError
from fmhatune.search.loop import Budget, Outcome, Search
from fmhatune.search.workshop import Workshop
from fmhatune.space import Narrowing
from fmhatune.store.choose import in_order
from fmhatune.store.results import Store
from fmhatune.store.table import flatten
from fmhatune_kernels.problem import Problem

if TYPE_CHECKING:
    import pandas


def searches(
    shop: Workshop,
    store: Store,
    problems: Sequence[Problem],
    narrowing: Narrowing,
    config: Mapping[str, object] | None,
    label: str | None,
    seed: int,
) -> Iterator[Search]:
    """One for each problem. Whatever is wrong with any of them is raised before the first."""
    store.database.require_writable()
    spaces = {}
    for problem in problems:
        if shop.gpu:
            shop.gpu.require_room(problem)
        if (spec := problem.spec) not in spaces:
            spaces[spec] = space_for(shop.supply, shop.arch, spec, narrowing, config)
    return (Search(shop, store, shop.study(each, label), spaces[each.spec], seed) for each in problems)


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
    **shape: Any,
) -> Outcome:
    """Does what `tune fmha` does. `shape` takes the other problem flags, such as `kv_heads` and `window`."""
    problem, store = Problem.of(hd, seq, **shape), Store(db)
    if (trials is not None and trials < 1) or (seconds is not None and seconds <= 0):
        raise UsageError("trials and seconds must be more than 0")
    with Workshop.open(arch, bundle, timing, family=family) as shop:
        return next(searches(shop, store, [problem], knobs or {}, config, label, seed)).run(
            Budget(trials, seconds, until_settled)
        )


def results(db: Path | str = "results.db") -> "pandas.DataFrame":
    """Every stored result, failures included, with a column for each part of the problem and each knob."""
    import pandas

    if not Path(db).exists():
        raise UsageError(f"there is no database at {db}")
    names, rows = flatten(in_order(Store(db).results()))
    return pandas.DataFrame(rows, columns=names)
