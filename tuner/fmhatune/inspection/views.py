"""The three answers of `tune inspect`, each as JSON, as text and as a picture."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fmhatune.inspection.layouts import ROWS, Layouts, ThreadPart
from fmhatune.inspection.picture import Picture
from fmhatune_kernels.sm100.plan import TMEM_COLUMNS, Plan

At = tuple[int, int]
_VECTOR = 8  # elements of one 16-byte store, which a swizzle keeps together


@dataclass(frozen=True)
class View:
    json: dict[str, Any]
    lines: list[str]
    picture: Picture


def _table(head: Sequence[object], body: Iterable[Sequence[object]]) -> list[str]:
    cells = [[str(cell) for cell in row] for row in (head, *body)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["", *("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in cells)]


def _draw_smem(layouts: Layouts, title: str) -> Picture:
    p, picture = layouts.p_smem, Picture()
    picture.text(0, 10, title)
    picture.text(0, 26, "A box is 8 elements: its byte offset, coloured by the four banks that it takes.")
    for place, k in enumerate(range(0, layouts.tile.tile_n, _VECTOR)):
        picture.text(50 + 48 * place + 24, 50, f"k={k}", centred=True)
        for m in range(16):
            picture.box(50 + 48 * place, 56 + 20 * m, 48, 20, p.byte_offset(m, k), p.byte_offset(m, k) // 16)
    for m in range(16):
        picture.text(0, 70 + 20 * m, f"m={m}")
    return picture


def smem_p(layouts: Layouts, at: At | None) -> View:
    p, tile = layouts.p_smem, layouts.tile
    title = f"P[m, k] in shared memory: {ROWS} x {tile.tile_n} {tile.dtype}, K-major, {p.swizzle_bytes}-byte swizzle"
    lines = [
        title,
        f"Layout: {p.matrix.text}",
        "Index it as sP[(m, k % 16), 0, k // 16]. The swizzle acts on the byte address, so align the tile to 1024.",
    ]
    json: dict[str, Any] = {"swizzle_bytes": p.swizzle_bytes, "layout": p.matrix.text}
    if at:
        json["byte_offset"] = p.byte_offset(*at)
        lines += ["", f"P[{at[0]}, {at[1]}] is at byte {p.byte_offset(*at)} ({p.unswizzled(*at)} before the swizzle)."]
    else:
        ks = range(0, tile.tile_n, _VECTOR)
        json |= {"k_step": _VECTOR, "byte_offsets": [[p.byte_offset(m, k) for k in ks] for m in range(ROWS)]}
        body = ([m, *(p.byte_offset(m, k) for k in ks)] for m in (*range(9), ROWS - 1))
        lines += [
            *_table(["m \\ k", *ks], body),
            "",
            "Byte offsets. The 7 elements after each follow it, 2 bytes apart.",
        ]
    return View(json, lines, _draw_smem(layouts, title))


class _ColumnRange(NamedTuple):
    name: str
    start: int
    columns: int


def _column_map(plan: Plan) -> list[_ColumnRange]:
    ranges = []
    for name in "OSP":
        region = plan.tmem_region(name)
        for index in range(region.copies):
            q_stage, buffer = divmod(index, region.copies // plan.q_stages)
            label = f"{name}{q_stage}" + (f".{buffer}" if region.copies > plan.q_stages else "")
            ranges.append(_ColumnRange(label, region.start + index * region.pitch, region.size))
    if (end := plan.tmem[-1].end) < TMEM_COLUMNS:
        ranges.append(_ColumnRange("free", end, TMEM_COLUMNS - end))
    return sorted(ranges, key=lambda each: each.start)


def _draw_tmem(plan: Plan, title: str) -> Picture:
    picture = Picture()
    picture.text(0, 10, title)
    for name, start, columns in _column_map(plan):
        top, height = (160, 40) if name[0] == "P" and plan.p_in_s else (40, 120)
        picture.box(2 * start, top, 2 * columns, height, name, {"O": 0, "S": 1, "P": 3}.get(name[0]))
        picture.text(2 * start, 34, start)
    picture.text(0, 220, "Columns run across; each holds 128 lanes of 32 bits. A P below an S shares its columns.")
    return picture


def _cells(part: ThreadPart) -> str:
    return f"lane {part.first[0]}, columns {part.first[1]}-{part.last[1]}"


def tmem(layouts: Layouts, plan: Plan) -> View:
    held = {"S": layouts.s, "P": layouts.p_tmem, "O": layouts.o}
    if not plan.p_in_tmem:
        del held["P"]
    ranges, load, store = _column_map(plan), layouts.loads[0].words, layouts.stores[0].words
    title = f"Tensor memory at hd {plan.spec.hd}, {plan.spec.dtype}: {plan.tmem_columns} columns allocated"
    threads = (
        [own.thread, _cells(own), _cells(out) if plan.p_in_tmem else f"row {out.first[0]}, in shared memory"]
        for own, out in zip(layouts.loads, layouts.stores, strict=True)
    )
    lines = [
        title,
        " ".join(f"{name}={value}" for name, value in vars(plan.config).items()),
        *_table(["matrix", "columns", "layout"], ([name, it.columns, it.matrix.text] for name, it in held.items())),
        *_table(["columns", "hold"], ([f"{it.start}-{it.start + it.columns - 1}", it.name] for it in ranges)),
        *(["Each P overwrites the first half of its S."] if plan.p_in_s else []),
        *_table(["thread", f"loads {load} floats of S", f"stores {store} words of P"], threads),
    ]
    json = {
        "columns": {name: held[name].columns if name in held else 0 for name in "SPO"},
        "load_per_thread": load,
        "store_per_thread": store,
        "layouts": {name: layout.matrix.text for name, layout in held.items()},
        "map": [each._asdict() for each in ranges],
        "config": vars(plan.config),
    }
    return View(json, lines, _draw_tmem(plan, title))


def _draw_p_map(all_layouts: Sequence[Layouts]) -> Picture:
    picture = Picture()
    for number, layouts in enumerate(all_layouts):
        top = 230 * number
        picture.text(0, top + 10, f"PV GEMM of width {layouts.tile.width}: the first lanes and columns")
        for name, layout, y in (("S", layouts.s, top + 36), ("P", layouts.p_tmem, top + 130)):
            width = 112 / layout.packing
            for m in range(3):
                picture.text(0, y + 22 * layout.cell(m, 0).lane + 15, f"lane {layout.cell(m, 0).lane}")
                for k in range(8):
                    lane, column, half = layout.cell(m, k)
                    picture.box(60 + 112 * column + width * half, y + 22 * lane, width, 22, f"{name}[{m},{k}]", k)
            for column in range(8 // layout.packing):
                picture.text(60 + 112 * column, y - 5, f"column {column}")
    return picture


def _places(layouts: Layouts, at: At) -> dict[str, Any]:
    s = layouts.s.cell(*at)
    return {"s": {"lane": s.lane, "column": s.column}, "p": layouts.p_tmem.cell(*at)._asdict()}


def p_map(all_layouts: Sequence[Layouts], at: At | None) -> View:
    first = all_layouts[0]
    last = first.tile.tile_n - 1
    points = [at] if at else [(0, 0), (0, 1), (0, 2), (0, 3), (1, 0), (32, last // 2), (ROWS - 1, last)]
    body = (
        [layouts.tile.width, *point, *layouts.s.cell(*point)[:2], *layouts.p_tmem.cell(*point)]
        for layouts in all_layouts
        for point in points
    )
    lines = [
        f"S[m, k] as the QK GEMM's accumulator, and P[m, k] as the PV GEMM's operand: {first.tile.dtype}",
        f"S: {first.s.matrix.text}",
        *(f"P at width {layouts.tile.width}: {layouts.p_tmem.matrix.text}" for layouts in all_layouts),
        *_table(["width", "m", "k", "S lane", "S column", "P lane", "P column", "P half"], body),
        "",
        "Columns count from each tile's start. Half 0 is the low 16 bits.",
    ]
    widths = [
        {"width": layouts.tile.width, "cells": [{"m": m, "k": k, **_places(layouts, (m, k))} for m, k in points]}
        for layouts in all_layouts
    ]
    return View({**(_places(first, at) if at else {}), "widths": widths}, lines, _draw_p_map(all_layouts))
