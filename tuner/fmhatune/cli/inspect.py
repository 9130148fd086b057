"""`tune inspect`: the layouts of the Blackwell kernel."""

from pathlib import Path
from typing import Annotated

import typer

from fmhatune.cli import output
from fmhatune.cli.options import Json, Set, one_variant
from fmhatune.errors import UsageError
from fmhatune.host.paths import replacing
from fmhatune.inspection import ask, request, views
from fmhatune.inspection.layouts import Tile

app = typer.Typer(help="Show where the SM100 kernel keeps S, P and O.", no_args_is_help=True)

HeadSize = Annotated[int, typer.Option("--hd", help="Head size.")]
Dtype = Annotated[str, typer.Option("--dtype", help="bf16 or fp16.")]
At = Annotated[str | None, typer.Option("--at", metavar="M,K", help="Show one element.")]
Verify = Annotated[bool, typer.Option("--verify", help="Check with a kernel, on an SM100 GPU or in the emulator.")]
Out = Annotated[Path | None, typer.Option("--out", metavar="FILE.svg", help="Draw a picture.")]

_WIDTHS = (16, 64, 128)


def _show(view: views.View, verification: ask.Verification | None, out: Path | None, as_json: bool) -> None:
    if out is not None:
        if out.suffix.lower() != ".svg":
            raise UsageError(f"--out {out} must end in .svg: the picture is an SVG")
        with replacing(out) as scratch:
            scratch.write_text(view.picture.svg(), encoding="utf-8")
    value, lines = dict(view.json), list(view.lines)
    if verification:
        value |= {"verified": not verification.complaint, **vars(verification)}
        lines += ["", str(verification)]
    if as_json:
        output.emit(value)
    else:
        for line in lines:
            output.say(line)
    if verification and verification.complaint:
        raise typer.Exit(1)


@app.command("smem-p")
def smem_p(
    hd: HeadSize = 64,
    dtype: Dtype = "bf16",
    settings: Set = None,
    at: At = None,
    verify: Verify = False,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Where P[m, k] lies in shared memory."""
    tile = request.tile_of(request.spec_of(hd, dtype).hd, dtype, one_variant(settings, None), "smem")
    point = request.coordinate(at, tile)
    (layouts,) = ask.layouts_of([tile])
    _show(views.smem_p(layouts, point), ask.verify([(layouts, "smem")]) if verify else None, out, as_json)


@app.command("tmem")
def tmem(
    hd: HeadSize = 64, dtype: Dtype = "bf16", settings: Set = None, out: Out = None, as_json: Json = False
) -> None:
    """The layouts and columns of S, P and O in tensor memory, and what each thread loads and stores."""
    plan = request.plan_of(hd, dtype, one_variant(settings, None))
    (layouts,) = ask.layouts_of([Tile(dtype, hd, plan.config.tile_n, plan.ctas)])
    _show(views.tmem(layouts, plan), None, out, as_json)


@app.command("p-map")
def p_map(
    hd: Annotated[int | None, typer.Option("--hd", help="The second product's width. Default: 16, 64 and 128.")] = None,
    dtype: Dtype = "bf16",
    settings: Set = None,
    at: At = None,
    verify: Verify = False,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """The lane, column and half of P[m, k] in tensor memory, beside those of S[m, k]."""
    tiles = [
        request.tile_of(width, dtype, one_variant(settings, None), "tmem")
        for width in (_WIDTHS if hd is None else [hd])
    ]
    point = request.coordinate(at, tiles[0])
    all_layouts = ask.layouts_of(tiles)
    probes = [(all_layouts[-1], "scores"), *((layouts, "tmem") for layouts in all_layouts)]
    _show(views.p_map(all_layouts, point), ask.verify(probes) if verify else None, out, as_json)
