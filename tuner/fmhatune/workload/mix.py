"""Puts together a model, a file of rows and the flags, and sums up how a mix of problems fares."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fmhatune.errors import UsageError
from fmhatune.records import PeerResult, Result
from fmhatune.workload.model import read_model
from fmhatune.workload.ranks import of_one_rank
from fmhatune.workload.request_log import read_requests
from fmhatune.workload.rows import MAX_ROWS, Note, Row, read_rows
from fmhatune_kernels.problem import Problem

Mix = dict[Problem, float]

_PAGE_SIZE = 16
_FROM_THE_LOG = ("seq", "seq_k", "decodes", "varlen", "backward")


def _problem(place: str, parts: Mapping[str, Any], ranks: int | None) -> Problem:
    try:
        if missing := [f"--{name}" for name in ("hd", "seq") if name not in parts]:
            raise ValueError(f"the problem needs {' and '.join(missing)}, as in --hd 64 --seq 4096")
        return Problem.of(**of_one_rank(parts, ranks))
    except ValueError as error:
        raise UsageError(f"{place}: {error}" if place else str(error)) from None


def _request_rows(path: Path, flags: Mapping[str, Sequence[Any]], note: Note) -> list[Row]:
    """The steps of a server that answers the log's requests, for each `batch` among the flags."""
    from fmhatune.workload.batching import Traffic  # It loads NumPy.

    if typed := [name for name in _FROM_THE_LOG if any(flags.get(name, ()))]:
        raise UsageError(
            f"--requests makes its own lengths and kinds of call: leave out --{typed[0].replace('_', '-')}"
        )
    if False in flags.get("causal", ()):
        raise UsageError("--requests is for a model that generates, which is causal: leave out --no-causal")
    traffic = Traffic(read_requests(path, note))
    served = {"causal": True} | ({} if "page_size" in flags else {"page_size": _PAGE_SIZE})
    batches = flags.get("batch") or [traffic.default_batch]
    return [Row("", sizes | served, share) for batch in batches for sizes, share in traffic.steps(batch)]


def mix_of(
    flags: Mapping[str, Sequence[Any]],
    model: Path | None = None,
    workload: Path | None = None,
    note: Note = warnings.warn,
    requests: Path | None = None,
    tp: int | None = None,
) -> Mix:
    """The problems with their weights. A row's cells go before the flags, and the flags before the model.

    The rows are a `workload`'s, or the steps that a log of `requests` needs. With `tp`, the heads are those of one of
    so many ranks. Equal problems add their weights. `note` is told how each doubtful line of a file was read.
    """
    notes: list[str] = []
    if requests and workload:
        raise UsageError("--requests cannot go with --workload")
    if requests and not model and "hd" not in flags:
        raise UsageError("--requests needs --model, or the heads, as in --hd 128 --heads 32 --kv-heads 8")
    if requests:
        rows = _request_rows(requests, flags, notes.append)
    else:
        rows = read_rows(workload, notes.append) if workload else [Row(str(model or ""), {}, 1.0)]
    given = set(flags) | set.intersection(*(set(row.parts) for row in rows))
    layers = read_model(model, given) if model else [({}, 1.0)]
    if requests and "causal" not in flags and any(layer.get("causal") is False for layer, _ in layers):
        raise UsageError(f"{model} has attention that is not causal, and --requests is for a model that generates")
    mix: Mix = {}
    for row in rows:
        free = {name: values for name, values in flags.items() if name not in row.parts}
        for values, (layer, share) in itertools.product(itertools.product(*free.values()), layers):
            problem = _problem(row.place, {**layer, **dict(zip(free, values, strict=True)), **row.parts}, tp)
            mix[problem] = mix.get(problem, 0) + row.weight * share
            if len(mix) > 2 * MAX_ROWS:
                raise UsageError(f"that is over {2 * MAX_ROWS:,} problems")
    if not any(mix.values()):
        raise UsageError(f"every weight in {workload} is 0")
    for line in notes:  # Only now, so that an error is the only line.
        note(line)
    return mix


class Total(NamedTuple):
    """Weighted mean times for one call, over the `problems` that both we and the peer ran."""

    peer: str
    problems: int
    ours_us: float
    peer_us: float
    worst: Problem
    worst_speedup: float


def totals(mix: Mix, races: Sequence[tuple[Result | None, Sequence[PeerResult]]]) -> list[Total]:
    times: dict[str, list[tuple[Problem, float, float]]] = {}
    for best, peers in races:
        for peer in peers:
            if best and best.time_us and peer.time_us and mix[peer.problem]:
                times.setdefault(peer.name, []).append((peer.problem, best.time_us, peer.time_us))

    def total(name: str, shapes: list[tuple[Problem, float, float]]) -> Total:
        weight = sum(mix[problem] for problem, _, _ in shapes)
        ours = sum(mix[problem] * own for problem, own, _ in shapes) / weight
        theirs = sum(mix[problem] * other for problem, _, other in shapes) / weight
        worst, own, other = min(shapes, key=lambda shape: shape[2] / shape[1])
        return Total(name, len(shapes), ours, theirs, worst, other / own)

    return list(itertools.starmap(total, times.items()))
