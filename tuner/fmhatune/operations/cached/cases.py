"""The caches on which the gate tries a kernel. Every slot that holds no key is NaN, and the pages are shuffled."""

import itertools
import math
from dataclasses import replace
from typing import Any

import torch

from fmhatune.emulator.launch import untouched_zeros
from fmhatune.launch.call import DTYPES
from fmhatune.operations.cached.reference import bits_of, stored
from fmhatune.operations.forward.arguments import scalars_of
from fmhatune.operations.forward.cases import make_extreme, make_rows, make_sinks, problem_for
from fmhatune.operations.operation import Case
from fmhatune_kernels.problem import FIELDS, Problem, Spec, Window

_NO_PAGE = 2**31 - 1
_NAN_BITS = -1


def hard_cases(spec: Spec) -> list[Case]:
    """Cases that are small enough for the emulator, in pages of sizes that do and do not divide a KV tile."""

    def case(name: str, lengths: list[tuple[int, int]], window: Window, softcap: float, **options: Any) -> Case:
        queries, keys = zip(*lengths, strict=True)
        own: dict[str, Any] = {"page_size": 16}
        own |= {name: options.pop(name) for name in list(options) if name in FIELDS}
        problem = problem_for(spec, max(queries), max(keys), window, softcap)
        problem = replace(problem, batch=len(lengths), varlen=len(set(queries)) > 1, **own)
        return Case(name, problem, packing=tuple(lengths), **options)

    # More sequences than a warp has lanes, so that a search among them takes two rounds.
    many = [(1, 1 + n % 4) for n in range(30)]
    uneven = [(1, 37), (1, 1301), (1, 0), (1, 130)]
    mixed = [(0, 0), (1, 290), (150, 275), (0, 9), (5, 5), *many, (3, 67), (0, 0)]
    few = [(3, 141), (3, 2), (3, 64)]
    grouped = {"heads": 6, "kv_heads": 2}
    return [
        case("one long sequence", uneven, (1100, 0), 3.0, heads=4, sm_count=9),
        case("a mixed batch that appends", mixed, (90, 7), 3.0, heads=2, page_size=3, appended=1, sm_count=5),
        case("a dense cache", few, (37, 5), 1.5, **grouped, dense=True, strided=True, appended=2, scale=0.2),
        case("stray lengths and pages", [(2, 160), (2, 2), (2, 99)], (70, -1), 1e6, appended=2, stray=True, sm_count=2),
        case(
            "extreme scores in a cache", [(15, 531)], (400, 20), 50.0, heads=4, page_size=128, extreme=True, scale=0.125
        ),
        case(
            "pages of one key, no LSE", [(1, 70), (1, 3)], (40, 0), 0.5, **grouped, page_size=1, lse=False, strided=True
        ),
    ]


def _lengths(case: Case) -> list[tuple[int, int]]:
    problem = case.problem
    return list(case.packing or (problem.lengths if problem.varlen else [(problem.seq, problem.seq_k)] * problem.batch))


def _page_table(case: Case, generator: torch.Generator) -> torch.Tensor:
    """Each sequence's pages, in random order. The entries that it does not need name no page."""
    keys = torch.tensor([seq_k for _, seq_k in _lengths(case)], device=generator.device)
    needed = -(-keys // (case.problem.page_size or 1))
    used = torch.arange(int(needed.max()), device=keys.device) < needed[:, None]
    pages = torch.randperm(int(needed.sum()), generator=generator, device=keys.device)
    return torch.full_like(used, _NO_PAGE, dtype=torch.int32).masked_scatter_(used, pages.int())


def _scales(problem: Problem, extreme: bool, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """Each head's scales differ. Extreme scores must stay whole numbers, so there the one scale of K is 2."""
    k_scale, v_scale = 2 ** (-5 + 3 * torch.rand(2, problem.kv_heads, generator=generator, device=generator.device))
    return {"k_scale": k_scale.new_tensor([2.0]) if extreme else k_scale, "v_scale": v_scale}


def _pool(rows: torch.Tensor, cached: torch.Tensor, table: torch.Tensor | None, case: Case) -> torch.Tensor:
    """The cache that holds the first `cached` of each sequence's `rows`, and NaN or zeros in every other slot."""
    if case.blank:
        pages = rows.shape[:2] if table is None else (int((table != _NO_PAGE).sum()), case.problem.page_size or 1)
        return untouched_zeros((*pages, *rows.shape[2:]), DTYPES[case.problem.kv_dtype or case.problem.dtype])
    bits = bits_of(rows)
    bits[torch.arange(rows.shape[1], device=rows.device) >= cached[:, None]] = 0 if case.zeroed else _NAN_BITS
    if table is None:
        return rows
    used = table != _NO_PAGE
    return bits.view(*table.shape, -1, *rows.shape[2:])[used][table[used].argsort()].view(rows.dtype)


def _lead_astray(call: dict[str, Any]) -> None:
    """Makes the first sequence overflow its table, the second's length negative, and two of the last's pages absent."""
    call["lengths"][:2] = torch.tensor([2**31 - 1, -5])
    call["page_table"][0, -1], spare = call["page_table"][-1, 2], call["page_table"][0, -1].clone()
    call["page_table"][-1, 1:4] = torch.tensor([-1, spare, len(call["k"])])
    for name in "kv":
        call[name].copy_(call[name].float().nan_to_num(1.0))


def make_call(case: Case, device: torch.device) -> dict[str, Any]:
    """Seeded random queries and a cache for the case, and its scalars."""
    problem, generator = case.problem, torch.Generator(device).manual_seed(0)
    queries, keys = torch.tensor(_lengths(case), dtype=torch.int32, device=device).T
    page_size = problem.page_size or 1
    table = None if case.dense or not problem.page_size else _page_table(case, generator)
    capacity = math.ceil(int(keys.max()) / page_size) * page_size
    rows = (1, sum(seq for seq, _ in _lengths(case))) if problem.varlen else (problem.batch, problem.seq)

    def normal(*shape: int) -> torch.Tensor:
        return make_rows(case, shape, generator)

    head_sizes = {"k": problem.hd, "v": problem.spec.head_size_v}
    call: dict[str, Any] = {"q": normal(*rows, problem.heads, problem.hd)}
    call |= {name: normal(len(keys), capacity, problem.kv_heads, hd) for name, hd in head_sizes.items()}
    if case.extreme:
        make_extreme(call["q"].round_(), call["k"].round_())
    if problem.kv_dtype:
        call |= _scales(problem, case.extreme, generator)
        call |= {name: stored(call[name], call[f"{name}_scale"]) for name in head_sizes if not case.blank}
        call |= {"has_k_scale": 1, "has_v_scale": 1, "k_scale_number": 1.0, "v_scale_number": 1.0}
    call["lengths"] = (keys - (queries if problem.varlen and case.appended else case.appended)).contiguous()
    call |= {name: _pool(call[name], call["lengths"], table, case) for name in head_sizes}
    if case.appended:
        new_rows = rows if problem.varlen else (problem.batch, case.appended)
        call |= {f"{name}_new": normal(*new_rows, problem.kv_heads, hd) for name, hd in head_sizes.items()}
    if table is not None:
        call["page_table"] = table
    if problem.varlen:
        call["starts_q"] = keys.new_tensor([*itertools.accumulate(queries.tolist(), initial=0)])
    if problem.sinks:
        call["sinks"] = make_sinks(case, generator)
    if case.stray:
        _lead_astray(call)
    flags = {"packed": problem.varlen, "has_lengths": True, "paged": table is not None, "append": case.appended > 0}
    call |= {name: int(value) for name, value in flags.items()}
    return {**call, **scalars_of(problem, case.scale), "sm_count": case.sm_count}
