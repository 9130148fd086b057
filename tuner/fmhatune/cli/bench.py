"""`tune bench`: our kernel beside the peers."""

import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fmhatune.cli import options, output
from fmhatune.cli.problem_flags import Shape, with_shape
from fmhatune.errors import UsageError
from fmhatune.records import PeerResult, Result
from fmhatune.workload import parsing
from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import Problem

if TYPE_CHECKING:
    from fmhatune.search.bench import Cell
    from fmhatune.search.context import TuningContext


@with_shape
def bench(
    shape: Shape,
    timing: options.Timing = "sustained",
    settings: options.Set = None,
    config: options.Pin = None,
    bundle: options.BundleFile = None,
    family: options.FamilyFile = None,
    peers: options.Peers = None,
    timeout: options.Timeout = "60s",
    db: options.Db = options.DEFAULT_DB,
    as_json: options.Json = False,
) -> None:
    """Time the best stored variant, or a pinned one, beside the peers. Stores nothing."""
    problems, given = shape.problems(), options.one_variant(settings, config)
    patience = parsing.seconds(timeout, "--timeout")

    from fmhatune.peers.own import own_peers
    from fmhatune.search import bench as benching
    from fmhatune.search.context import TuningContext

    own = own_peers(peers, db)
    with TuningContext.open(shape.arch, bundle, timing, family=family, patience_seconds=patience) as context:
        if not context.gpu:
            raise UsageError(f"timing needs an {context.arch} GPU, and there is none: see `tune doctor`")
        context.add_peers(own)
        for problem in problems:
            context.require_support(problem)
        configs, cells = _choose(context, problems, given, db), []
        with output.progress() as step:
            for problem, chosen in zip(problems, configs, strict=True):
                cells.append(benching.bench(context, problem, chosen))
                step(f"{problem}: {output.speed(cells[-1].result)}", len(cells), len(problems))
        matrix_tflops = context.gpu.matrix_tflops(problems[-1], timing)
    if as_json:
        output.emit(
            output.one_or_all(
                [{**c.to_json(matrix_tflops), "weight": shape.mix[c.result.study.problem]} for c in cells]
            )
        )
    else:
        _show(cells, matrix_tflops)
        output.weighted(shape.mix, [(cell.result, cell.peers) for cell in cells])
    for cell in cells:
        if cell.result.status != "ok":
            output.against(f"{cell.result.status} on {cell.result.study.problem}: {cell.result.detail}")


def _choose(context: "TuningContext", problems: list[Problem], given: dict[str, Any], db: Path) -> list[Config]:
    """The config to time for each problem.

    A stored one of another shape, card or source will do, since it is checked again.
    """
    from fmhatune.store.choose import nearest_winners
    from fmhatune.store.results import Store

    stored, configs = (
        [] if given else Store(db).bests({"arch": [context.arch], "family": [context.provider.family_name]}),
        [],
    )
    for problem in problems:
        usable = (
            r.config
            for r in nearest_winners(stored, problem)
            if context.provider.offers(context.variant(problem, r.config))
        )
        if (config := next(usable, None)) is None and not given:
            output.remark(f"no stored result that can be run for {problem}: timing its untuned config")
        configs.append(config or context.provider.complete_for(context.arch, problem, given))
    return configs


def _row(cell: "Cell", names: list[str], matrix_tflops: float) -> list[object]:
    ours, rival, peers = cell.result, cell.better_peer, {peer.name: peer for peer in cell.peers}

    def rate(who: Result | PeerResult) -> str:
        return (output.number(who.gb_per_s, ".0f") if ours.memory_bound else output.number(who.tflops)) or who.status

    share = ours.share_of_bandwidth if ours.memory_bound else ours.tflops and ours.tflops / matrix_tflops
    return [
        ours.study.problem,
        rate(ours),
        *(rate(peers[name]) if name in peers else None for name in names),
        rival and output.number(rival.speedup, ".3f"),
        rival and rival.interval and "{:.3f} to {:.3f}".format(*rival.interval),
        output.number(share, ".0%"),
    ]


def _table(cells: list["Cell"], ceiling: str, matrix_tflops: float) -> None:
    names = list(dict.fromkeys(peer.name for cell in cells for peer in cell.peers))
    headings = ["problem", ">ours", *(f">{name}" for name in names), ">over better peer", ">95% interval", ceiling]
    output.table(headings, [_row(cell, names, matrix_tflops) for cell in cells])


def _show(cells: list["Cell"], matrix_tflops: float) -> None:
    where = output.where(cells[0].result.study)
    if compute_bound := [cell for cell in cells if not cell.result.memory_bound]:
        output.say(f"TFLOP/s on {where}. A large matrix product runs at {matrix_tflops:.0f}.")
        _table(compute_bound, ">of matrix rate", matrix_tflops)
    if memory_bound := [cell for cell in cells if cell.result.memory_bound]:
        bandwidth = max(cell.result.read_gb_per_s or 0 for cell in memory_bound)
        output.say(f"GB/s on {where}.{f' A large read runs at {bandwidth:.0f}.' if bandwidth else ''}")
        _table(memory_bound, ">of bandwidth", matrix_tflops)
    for reason in dict.fromkeys(
        f"{p.name} {output.versus(p)}" if p.status != "ok" else f"{p.name}: {p.detail}"
        for cell in cells
        for p in cell.peers
        if p.status != "ok" or p.detail
    ):
        output.remark(reason)
    ratios = [rival.speedup for cell in cells if (rival := cell.better_peer) and rival.speedup]
    if len(cells) == 1:
        output.say(f"config: {output.knobs(cells[0].result.config)}")
    elif ratios:
        mean = statistics.geometric_mean(ratios)
        output.say(f"over the better peer in {len(ratios)} cells: geometric mean {mean:.3f}, worst {min(ratios):.3f}")
