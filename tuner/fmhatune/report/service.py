"""The views, live, and a JSON API for other machines. It never writes the database."""

import ipaddress
import threading
from collections.abc import Awaitable, Callable, Collection
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import ConfigDict, Field, create_model

import fmhatune
from fmhatune.cli.problem_flags import Shape, typed_as
from fmhatune.deploy import export
from fmhatune.errors import UsageError
from fmhatune.estimate.explanation import Explanation
from fmhatune.records import Result
from fmhatune.report import page
from fmhatune.report.views import Views
from fmhatune.store import browse
from fmhatune.store.choose import best_for
from fmhatune.store.results import Filters, Store
from fmhatune_kernels.declaration import Declaration
from fmhatune_kernels.problem import FIELDS

_NOTE = "Fmhatune-Note"


def _parameter(declared: Declaration) -> tuple[Any, Any]:
    kind: Any = Literal[declared.choices] if declared.choices else typed_as(declared)
    return kind | None, Field(None, description=declared.help)


_PARAMETERS: dict[str, Any] = {name: _parameter(declared) for name, declared in FIELDS.items()}
_ProblemFlags: Any = create_model("ProblemFlags", **_PARAMETERS)


class Selection(_ProblemFlags):  # type: ignore[misc]
    """The problem flags, as on the command line, and the other parts of a study."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_max_length=1000)

    arch: Literal["sm90", "sm100", "sm103"] | None = None
    timing: Literal["sustained", "rested"] | None = None
    label: str | None = None
    family: str | None = None
    gpu: str | None = Field(None, description="A part of the card's name.")

    def shape(self) -> Shape:
        return Shape({name: getattr(self, name) for name in FIELDS})

    def filters(self) -> Filters:
        return {name: [value] for name, value in self if name in ("arch", "timing", "label", "family") and value}


class Paging(Selection):
    offset: int = Field(0, ge=0, le=2**40)
    limit: int = Field(100, ge=1, le=1000)


def _typed(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except UsageError as error:
        raise HTTPException(422, str(error)) from None


def _note(asked: Selection, response: Response) -> None:
    """Says in a header how a list of sizes was read, if it could have been meant as one number."""
    if remarks := _typed(asked.shape().remarks):
        response.headers[_NOTE] = "; ".join(remarks)


def _with_remarks(asked: Selection, cause: str) -> str:
    return "; ".join([cause, *asked.shape().remarks()])


def _host_is_ours(header: str, names: Collection[str], any_address: bool) -> bool:
    """Whether a Host header names this machine.

    A page elsewhere can point a name of its own here, but it cannot do that with a bare address.
    """
    try:
        host = urlsplit(f"//{header}").hostname or ""
        return "@" not in header and (host in names or ipaddress.ip_address(host).is_loopback or any_address)
    except ValueError:
        return False


def make_app(db: Path, names: Collection[str] = (), any_address: bool = False) -> FastAPI:
    """The service. `names` are the host names that it answers to beside localhost."""
    # The interactive documentation would load its scripts from the internet.
    app = FastAPI(title="fmhatune", version=fmhatune.__version__, docs_url=None, redoc_url=None)
    names, shell = {"localhost", *map(str.lower, names)}, cache(lambda: page.page(None))
    modelled, modelling = dict[str, Explanation](), threading.Lock()
    views_at = lru_cache(1)(lambda stamp: Views(db, modelled))

    def views() -> Views:
        return views_at(browse.stamp(Store(db)))

    @lru_cache(256)
    def best_of(stamp: str, asked: Selection) -> list[Result]:
        problems = _typed(lambda: asked.shape().problems() if asked.shape().given else [])
        found = best_for(Store(db), set(problems), {"family": [None], **asked.filters()}, asked.gpu)
        missing = set(problems) - {result.study.problem for result in found}
        if missing or not found:
            cause = f"no result that passed is stored for {min(map(str, missing), default='that')}"
            raise HTTPException(404, _with_remarks(asked, cause))
        return found

    def one_best(asked: Selection, response: Response) -> Result:
        _note(asked, response)
        if (count := len(_typed(asked.shape().problems))) != 1:
            cause = f"this route takes one problem, and the parameters name {count}"
            raise HTTPException(422, _with_remarks(asked, cause))
        return best_of(views().stamp, asked)[0]

    @app.middleware("http")
    async def check_host(request: Request, go_on: Callable[[Request], Awaitable[Response]]) -> Response:
        if not _host_is_ours(request.headers.get("host", ""), names, any_address):
            return JSONResponse({"detail": "the Host header names another machine: see --allow-host"}, 400)
        response = await go_on(request)
        response.headers.update({"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"})
        return response

    @app.exception_handler(RequestValidationError)
    def name_the_parameter(_: Request, error: RequestValidationError) -> Response:
        return JSONResponse({"detail": "; ".join(f"{e['loc'][-1]}: {e['msg']}" for e in error.errors())}, 422)

    @app.exception_handler(UsageError)
    def database_trouble(_: Request, error: UsageError) -> Response:
        return JSONResponse({"detail": str(error)}, 503)

    @app.get("/", include_in_schema=False)
    def index() -> HTMLResponse:
        return HTMLResponse(shell())

    @app.get("/view/{route:path}", include_in_schema=False)
    def view(route: str) -> Response:
        try:
            return JSONResponse(page.answer(views(), route))
        except KeyError:
            raise HTTPException(404, "there is no such view") from None

    @app.post("/view/model/{key}/{result}", include_in_schema=False)
    def model(key: str, result: str) -> Response:
        """Runs the timing model on a stored variant, one at a time. Its answer is kept while the service runs."""
        try:
            with modelling:
                if result not in modelled:
                    views().model(key, result)
        except KeyError:
            raise HTTPException(404, "there is no such variant") from None
        return JSONResponse({})

    @app.get("/api/best")
    def best(asked: Annotated[Selection, Query()], response: Response) -> dict[str, Any]:
        """The best stored result for one problem, as `tune best --json` prints it. It needs `hd` and `seq`."""
        return one_best(asked, response).to_json()

    @app.get("/api/knobs")
    def knobs(asked: Annotated[Selection, Query()], response: Response) -> list[dict[str, Any]]:
        """What each knob is worth on one problem, the largest effect first. It needs `hd` and `seq`.

        `effect` is a share of the speed: what the slower of two variants that differ only in this knob loses, in the
        median over `pairs` such pairs. With no pair it is `best_against_best`.
        """
        study, now = one_best(asked, response).study, views()
        return [worth.to_json() for worth in now.contest(now.key_of(study)).worths]

    @app.get("/api/export")
    def table(asked: Annotated[Selection, Query()], response: Response) -> dict[str, Any]:
        """A table of the best configs, as `tune export` writes it, for some problems or for all."""
        _note(asked, response)
        return export.document(Store(db), export.of_one_source(best_of(views().stamp, asked)))

    @app.get("/api/results")
    def results(asked: Annotated[Paging, Query()], response: Response) -> dict[str, Any]:
        """Stored results, oldest first, failures included. Each parameter that is given is a filter."""
        _note(asked, response)
        now, filters = views(), {**asked.filters(), **_typed(lambda: asked.shape().filters())}
        if asked.gpu:
            gpus = {study.gpu or "" for card in now.cards.values() for study in card.studies.values()}
            filters["gpu"] = [gpu for gpu in gpus if asked.gpu.lower() in gpu.lower()]
        total, some = now.store.page(filters, asked.offset, asked.limit)
        return {"total": total, "offset": asked.offset, "limit": asked.limit, "results": [r.to_json() for r in some]}

    return app
