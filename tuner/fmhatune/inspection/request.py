"""Reads what was typed after `tune inspect`."""

from collections.abc import Mapping
from dataclasses import replace

from fmhatune.catalog.space import complete, knobs_of, narrow
from fmhatune.errors import UsageError
from fmhatune.inspection.layouts import ROWS, Tile
from fmhatune_kernels.problem import Problem, Spec
from fmhatune_kernels.sm100 import FAMILY
from fmhatune_kernels.sm100.plan import Plan, make_plan

# A layout can be shown for any size that the tensor cores take, though the generator offers fewer.
_SIZES = tuple(range(16, 257, 16))


def spec_of(hd: int, dtype: str) -> Spec:
    try:
        return Problem.of(hd, 1, dtype=dtype).spec
    except ValueError as error:
        raise UsageError(str(error)) from None


def plan_of(hd: int, dtype: str, given: Mapping[str, object]) -> Plan:
    spec = replace(spec_of(hd, dtype), causal=given.get("schedule") == "longest_first")
    return make_plan(spec, complete([FAMILY], spec, given))


def tile_of(width: int, dtype: str, given: Mapping[str, object], p_path: str) -> Tile:
    default = FAMILY.default(spec_of(64, dtype))
    if width not in _SIZES:
        raise UsageError(f"hd {width} is no width of a GEMM: use a multiple of 16 up to 256")
    knobs = narrow({**knobs_of(FAMILY), "tile_n": _SIZES}, {name: [value] for name, value in given.items()})
    if p_path not in knobs["p_path"]:
        raise UsageError(f"this view shows p_path={p_path}, not {given['p_path']}")
    tile_n, ctas = (int(knobs[name][0] if name in given else default[name]) for name in ("tile_n", "ctas"))
    return Tile(dtype, width, tile_n, ctas)


def coordinate(text: str | None, tile: Tile) -> tuple[int, int] | None:
    if text is None:
        return None
    try:
        m, k = map(int, text.split(","))
    except ValueError:
        raise UsageError(f"--at {text!r} must be two whole numbers, as in --at 1,8") from None
    if not (0 <= m < ROWS and 0 <= k < tile.tile_n):
        raise UsageError(f"--at {m},{k} is outside the tile of {ROWS} rows and {tile.tile_n} keys")
    return m, k
