"""Draws labelled, coloured boxes as SVG."""

from dataclasses import dataclass, field
from html import escape

_MARGIN = 16
_CHARACTER = 7  # pixels, a little more than the font's
_COLOURS = ("#a6cee3", "#b2df8a", "#fb9a99", "#fdbf6f", "#cab2d6", "#ffff99", "#8dd3c7", "#e5c494")


@dataclass
class Picture:
    _parts: list[str] = field(default_factory=list)
    _width: float = 0
    _height: float = 0

    def _reach(self, x: float, y: float) -> None:
        self._width, self._height = max(self._width, x), max(self._height, y)

    def text(self, x: float, y: float, words: object, centred: bool = False) -> None:
        anchor = "middle" if centred else "start"
        self._parts.append(f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(str(words))}</text>')
        self._reach(x + len(str(words)) * _CHARACTER / (2 if centred else 1), y)

    def box(self, x: float, y: float, width: float, height: float, label: object, colour: int | None) -> None:
        fill = "#f2f2f2" if colour is None else _COLOURS[colour % len(_COLOURS)]
        self._parts.append(f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{fill}" stroke="#555"/>')
        self.text(x + width / 2, y + height / 2 + 4, label, centred=True)
        self._reach(x + width, y + height)

    def svg(self) -> str:
        width, height = self._width + 2 * _MARGIN, self._height + 2 * _MARGIN
        return "\n".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
                'font-family="monospace" font-size="11">',
                '<rect width="100%" height="100%" fill="white"/>',
                f'<g transform="translate({_MARGIN},{_MARGIN})">',
                *self._parts,
                "</g></svg>\n",
            ]
        )
