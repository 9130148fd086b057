"""`tune report`, `tune serve` and `tune notebook`."""

import ipaddress
import shutil
import socket
from pathlib import Path
from typing import Annotated

from typer import Option

from fmhatune.cli import options, output
from fmhatune.errors import UsageError, require_extra
from fmhatune.host.paths import replacing, require_writable, shipped


def report(
    out: Annotated[Path, Option(metavar="FILE", help="The file to write.")] = Path("report.html"),
    db: options.Db = options.DEFAULT_DB,
    as_json: options.Json = False,
) -> None:
    """Write the results as one HTML file that works offline."""
    require_extra("report", "plotly")
    require_writable(out)
    if not db.exists():
        raise UsageError(f"{db} does not exist: run `tune fmha` first, or name a database with --db")

    from fmhatune.report.page import page
    from fmhatune.report.views import Views

    views = Views(db)
    text = page(views)
    with replacing(out) as scratch:
        scratch.write_text(text, encoding="utf-8")
    if not views.cards:
        output.remark(f"{db} has no results: run `tune fmha` first")
    if as_json:
        output.emit({"report": str(out), "bytes": out.stat().st_size})
    else:
        output.say(f"wrote {out}")


def serve(
    host: Annotated[str, Option(metavar="ADDRESS", help="To listen on. There is no password.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    names: Annotated[
        list[str] | None, Option("--allow-host", metavar="NAME", help="Another name for this machine. Repeatable.")
    ] = None,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Serve the results, live and read-only, with a JSON API."""
    require_extra("serve", "plotly", "fastapi", "uvicorn")

    import uvicorn

    from fmhatune.report.service import make_app
    from fmhatune.store.results import Store

    Store(db)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError, TypeError) as error:
        raise UsageError(f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', None) or error}") from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, port = listener.getsockname()[:2]
        public = not ipaddress.ip_address(address).is_loopback
        app = make_app(db, [host, *(names or ()), *[socket.gethostname()] * public], public)
        output.say(f"serving {db} at http://{f'[{address}]' if ':' in address else address}:{port}/")
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def notebook(
    out: Annotated[Path, Option(metavar="FILE", help="The copy to make.")] = Path("results.ipynb"),
) -> None:
    """Make a copy of the results notebook, to open with `jupyter lab`."""
    if out.exists():
        raise UsageError(f"{out} exists, and may hold your own work: choose another with --out")
    with replacing(out) as scratch:
        shutil.copyfile(shipped("dashboards") / "results.ipynb", scratch)
    output.say(f"wrote {out}: it needs 'fmhatune[notebook]'")
