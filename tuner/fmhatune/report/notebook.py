"""The views in a notebook, under selectors."""

import html
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas

from fmhatune.errors import UsageError, require_extra
from fmhatune.report.parts import COLOURS, Fact, Section
from fmhatune.report.views import Views

_NO_MATHEMATICS = "mathjax_ignore tex2jax_ignore"
_MOST_ROWS = 24  # A longer table scrolls.
_TILE = "flex: 1 1 11em; border: 1px solid #c5ccd5; border-radius: 8px; padding: 0.5em 0.9em"


def _tag(tag: str, text: str, style: str = "") -> str:
    return f'<{tag} class="{_NO_MATHEMATICS}" style="{style}">{html.escape(text)}</{tag}>'


def _tile(fact: Fact) -> str:
    value = f"<div>{_tag('b', fact.value, 'font-size: 1.8em')} {_tag('span', fact.unit)}</div>"
    notes = "".join(_tag("div", note, "font-size: 0.9em; opacity: 0.75") for note in fact.notes)
    return f'<div style="{_TILE}">{_tag("div", fact.label)}{value}{notes}</div>'


def _table(table: pandas.DataFrame) -> str:
    cells = table.astype(object).fillna("").to_html(index=False, classes=_NO_MATHEMATICS)
    cells = cells.replace("<td>", '<td style="text-align: left">').replace("<th>", '<th style="text-align: left">')
    return f'<div style="max-height: 32em; overflow: auto">{cells}</div>' if len(table) > _MOST_ROWS else cells


def _pieces(section: Section) -> Iterable[dict[str, Any]]:
    """A section as Jupyter's display bundles, by media type."""
    above = [_tag("h3", section.title), _tag("p", section.note)]
    if section.facts:
        above.append(
            f'<div style="display: flex; flex-wrap: wrap; gap: 0.6em">{"".join(map(_tile, section.facts))}</div>'
        )
    above += [_tag("p", remark, "margin: 0.6em 0 0") for remark in section.remarks]
    if section.config is not None:
        address = f"data:application/json;charset=utf-8,{quote(section.config_json)}"
        above.append(f'<p><a download="config.json" href="{address}">Download this config as JSON</a></p>')
    yield {"text/html": "".join(above)}
    figures = [{"application/vnd.plotly.v1+json": figure} for figure in section.figures]
    before = section.beside or len(figures)
    yield from figures[:before]
    yield from ({"text/html": _table(table)} for table in section.tables if len(table))
    yield from figures[before:]
    for purpose, line in section.commands:
        yield {"text/html": _tag("p", f"{purpose}:") + _tag("pre", line, "word-break: normal")}


class Notebook:
    """The views for a notebook.

    Each method shows selectors and a view that follows them. `views` has the tables and figures themselves.
    """

    def __init__(self, db: Path | str = "results.db") -> None:
        require_extra("notebook", "plotly", "ipywidgets")
        from ipywidgets import Dropdown

        self.views = Views(db)
        self._redraws: list[Callable[[], None]] = []
        self.card, self.problem, self.variant = (
            Dropdown(description=name, layout={"width": "95%"}) for name in ("Card", "Problem", "Variant")
        )
        self.card.observe(self._offer_problems, "value")
        self.problem.observe(lambda new: _offer(self.variant, self.views.variants(new.new) if new.new else {}), "value")
        _offer(self.card, {key: card.name for key, card in self.views.cards.items()})

    def _offer_problems(self, _: object) -> None:
        card = self.views.cards[self.card.value]
        _offer(self.problem, card.short_names(), card.first)

    def _follow(self, selectors: list[Any], sections: Callable[[], list[Section]]) -> None:
        """Shows the selectors, and sections that are drawn again whenever the last of them changes."""
        from IPython.display import display
        from ipywidgets import Output

        output = Output()

        def draw(_: object = None) -> None:
            if selectors[-1].value is None:
                return
            card, shown = self.views.cards[self.card.value], sections()
            banner = _tag("p", card.banner, f"background: {COLOURS[card.kind]}; color: white; padding: 0.4em")
            pieces = [{"text/html": banner}, *(piece for section in shown for piece in _pieces(section))]
            output.outputs = tuple({"output_type": "display_data", "data": data, "metadata": {}} for data in pieces)

        selectors[-1].observe(draw, "value")
        self._redraws.append(draw)
        draw()
        if self.views.cards:
            display(*selectors, output)
        else:
            display(*_pieces(self.views.empty), raw=True)

    def show_answer(self) -> None:
        """The best config for a problem, its speed, and its lead over the peers."""
        self._follow([self.card, self.problem], lambda: [self.views.answer(self.problem.value)])

    def show_card(self) -> None:
        self._follow([self.card], lambda: self.views.overview(self.card.value))

    def show_problem(self, answer: bool = True) -> None:
        """Every section on a problem. Without `answer`, the one that `show_answer` shows is left out."""
        self._follow([self.problem], lambda: self.views.problem(self.problem.value)[0 if answer else 1 :])

    def show_variant(self) -> None:
        self._follow([self.variant], lambda: self.views.variant(self.problem.value, self.variant.value))

    def results(self) -> pandas.DataFrame:
        """A row for each variant on the chosen card."""
        return self.views.frame(self.card.value)

    def model(self) -> None:
        """Runs the timing model on the chosen variant, and shows what it says. That takes about 20 seconds."""
        if self.variant.value is None:
            raise UsageError("there is no variant to model")
        self.views.model(self.problem.value, self.variant.value)
        for draw in self._redraws:
            draw()


def _offer(selector: Any, names: Mapping[str, str], chosen: str | None = None) -> None:
    selector.value = None  # Or a choice at the same place in the new list would pass for no change.
    selector.options = [(name, key) for key, name in names.items()]
    selector.value = chosen or next(iter(names), None)
