"""Lays a table out within a terminal's width. It breaks lines between words, and never cuts a figure short."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence

_GAP = "  "
_NARROWEST_TEXT = 12  # Text in a narrower column is hard to read, so each row is then printed as a list.


def _wrapped(text: str, width: int) -> list[str]:
    return [text] if len(text) <= width else textwrap.wrap(text, width, break_on_hyphens=False)


def _least_width(heading: str, cells: Sequence[str], is_figure: bool) -> int:
    longest_word = max(map(len, " ".join([heading, *cells]).split()), default=0)
    longest_cell = max(map(len, cells), default=0)
    return max(longest_word, longest_cell if is_figure else min(longest_cell, _NARROWEST_TEXT))


def _shared_out(least: Sequence[int], wanted: Sequence[int], room: int) -> list[int]:
    """Widths between the least and the wanted. The columns that lack little are served first."""
    widths, spare = list(least), room - sum(least)
    by_need = sorted(range(len(widths)), key=lambda column: wanted[column] - least[column])
    for served, column in enumerate(by_need):
        more = min(wanted[column] - least[column], spare // (len(widths) - served))
        widths[column] += more
        spare -= more
    return widths


def _as_lists(headings: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> Iterator[str]:
    for row in rows:
        for heading, cell in zip(headings, row, strict=True):
            if cell:
                line = f"{heading}: {cell}" if heading else cell
                yield from textwrap.wrap(line, width, subsequent_indent=_GAP, break_on_hyphens=False)
        yield ""


def lines_of(headings: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> Iterator[str]:
    """The table's lines. A heading that starts with `>` marks a column of figures, which are aligned to the right."""
    figures = [heading.startswith(">") for heading in headings]
    headings = [heading.lstrip(">") for heading in headings]
    columns = [[row[column] for row in rows] for column in range(len(headings))]
    least = list(map(_least_width, headings, columns, figures))
    room = width - len(_GAP) * (len(headings) - 1)
    if sum(least) > room:
        yield from _as_lists(headings, rows, width)
        return
    wanted = [max(map(len, [heading, *cells])) for heading, cells in zip(headings, columns, strict=True)]
    widths = _shared_out(least, wanted, room)

    def lines(row: Sequence[str]) -> Iterator[str]:
        for parts in itertools.zip_longest(*map(_wrapped, row, widths), fillvalue=""):
            cells = zip(parts, widths, figures, strict=True)
            yield _GAP.join(text.rjust(size) if right else text.ljust(size) for text, size, right in cells).rstrip()

    yield from lines(headings)
    yield "─" * (sum(widths) + width - room)
    for row in rows:
        yield from lines(row)
