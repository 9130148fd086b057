"""The views in a notebook, under selectors."""

import html
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from fmhatune.errors import require_extra
from fmhatune.report.parts import COLOURS, Section
from fmhatune.report.views import EMPTY, Views

_NO_MATHEMATICS = "mathjax_ignore tex2jax_ignore"


def _text(text: str, tag: str, style: str = "") -> dict[str, Any]:
    return {"text/html": f'<{tag} class="{_NO_MATHEMATICS}" style="{style}">{html.escape(text)}</{tag}>'}


def _pieces(section: Section) -> Iterable[dict[str, Any]]:
    """A section as Jupyter's display bundles, by media type."""
    yield _text(section.title, "h3")
    yield _text(section.note, "p")
    yield from ({"application/vnd.plotly.v1+json": figure} for figure in section.figures)
    for table in filter(len, section.tables):
        cells = table.to_html(index=False, na_rep="", classes=_NO_MATHEMATICS)
        yield {"text/html": f'<div style="max-height: 24em; overflow: auto">{cells}</div>'}
    if section.code:
        yield _text(section.code, "pre")


class Notebook:
    """The views for a notebook.

    Each method shows a selector and a view that follows it. `views` has the tables and figures themselves.
    """

    def __init__(self, db: Path | str = "results.db") -> None:
        require_extra("notebook", "plotly", "ipywidgets")
        from ipywidgets import Dropdown

        self.views = Views(db)
        self.card, self.problem, self.variant = (
            Dropdown(description=name, layout={"width": "95%"}) for name in ("Card", "Problem", "Variant")
        )
        self.card.observe(lambda _: _offer(self.problem, self.views.cards[self.card.value].problems()), "value")
        self.problem.observe(lambda new: _offer(self.variant, self.views.variants(new.new) if new.new else {}), "value")
        _offer(self.card, {key: card.name for key, card in self.views.cards.items()})

    def _follow(self, selector: Any, sections: Callable[[], list[Section]]) -> None:
        from IPython.display import display
        from ipywidgets import Output

        output = Output()

        def draw(_: object = None) -> None:
            if selector.value is None:
                return
            card, shown = self.views.cards[self.card.value], sections()
            banner = _text(card.banner, "p", f"background: {COLOURS[card.kind]}; color: white; padding: 0.4em")
            pieces = [banner, *(piece for section in shown for piece in _pieces(section))]
            output.outputs = tuple({"output_type": "display_data", "data": data, "metadata": {}} for data in pieces)

        selector.observe(draw, "value")
        draw()
        if self.views.cards:
            display(selector, output)
        else:
            display(*_pieces(EMPTY), raw=True)

    def show_card(self) -> None:
        self._follow(self.card, lambda: self.views.overview(self.card.value))

    def show_problem(self) -> None:
        self._follow(self.problem, lambda: self.views.problem(self.problem.value))

    def show_variant(self) -> None:
        self._follow(self.variant, lambda: self.views.variant(self.problem.value, self.variant.value))


def _offer(selector: Any, names: dict[str, str]) -> None:
    selector.value = None  # Or a choice at the same place in the new list would pass for no change.
    selector.options = [(name, key) for key, name in names.items()]
    selector.value = next(iter(names), None)
